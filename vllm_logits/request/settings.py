"""Engine-wide settings: `additional_config={"logits": {...}}`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import PlainValidator

from vllm_logits.arrays import NARROW_OPTIONS, OPTIONS
from vllm_logits.checks import OptionError, check_names, refuse
from vllm_logits.request import fields
from vllm_logits.request.fields import Count, Flag
from vllm_logits.request.layers import read_layers
from vllm_logits.request.options import View, gathered_ids, needed_views

VIEWS = ("statistics", *OPTIONS)
IDS_WITHOUT_DENSE = 256
_LEAST_GPU_BYTES = 256 << 20  # A chunk must hold one row of the costliest view.


def _check_views(value: Any) -> Sequence[str]:
    if not isinstance(value, list | tuple):
        refuse("", f"a list of some of {', '.join(VIEWS)}", value)
    check_names(value, VIEWS, "")
    if "max_pool" in value and "dense" not in value:
        raise OptionError("", "has max_pool but not dense, though one pooled row is dense.")
    return list(value)


def _check_layers(value: Any) -> Sequence[int] | str:
    if isinstance(value, str):
        return value if value == "all" else refuse("", '"all", or a list of layer numbers', value)
    return () if isinstance(value, list | tuple) and not value else read_layers(value)


@dataclass(frozen=True)
class Settings:
    """The engine's limits and switches for logits. docs/http.md describes each of them."""

    max_request_bytes: Count = 2 << 30
    max_inflight_bytes: Count = 8 << 30
    max_gpu_bytes: Count = 1 << 30
    stall_timeout_seconds: Count = 60
    allowed_views: Annotated[Sequence[str], PlainValidator(_check_views)] = VIEWS
    max_ids_per_row: Count | None = None
    always_return_token_ids: Flag = False
    serve_head: Flag = False
    layers: Annotated[Sequence[int] | str, PlainValidator(_check_layers)] = ()

    def __post_init__(self) -> None:
        fields.validate(self)
        if self.max_gpu_bytes < _LEAST_GPU_BYTES:
            refuse("max_gpu_bytes", f"at least {_LEAST_GPU_BYTES} (256 MiB)", self.max_gpu_bytes)

    @classmethod
    def of(cls, vllm_config: Any) -> "Settings":
        extra = vllm_config.additional_config
        given = extra.get("logits") if isinstance(extra, Mapping) else None
        if given is None:
            return _DEFAULTS
        # In a view, None means the default. Here a user could mean "no views" or "no limit" by it.
        for name, value in given.items() if isinstance(given, Mapping) else ():
            if value is None:
                refuse(f"additional_config.logits.{name}", "given a value, or left out", value)
        expected = 'a mapping of settings, such as {"max_request_bytes": 1000000}'
        return fields.parse(cls, given, "additional_config.logits", expected)

    @property
    def has_chosen_views(self) -> bool:
        """Whether the operator has set `allowed_views`, which then holds for every caller."""
        return self.allowed_views is not VIEWS

    @property
    def ids_per_row(self) -> float:
        """The limit on ids in a row. Without one, top_k or gather could stand in for dense rows."""
        unset = math.inf if "dense" in self.allowed_views else IDS_WITHOUT_DENSE
        return self.max_ids_per_row or unset

    def check_view(self, view: View) -> None:
        for option, name in needed_views(view).items():
            if name not in self.allowed_views:
                raise OptionError(
                    option,
                    f"is not allowed on this engine. Its allowed_views are {self.allowed_views}.",
                )
        for option, width in ids_in_a_row(view).items():
            if width > (limit := self.ids_per_row):
                raise OptionError(
                    option,
                    f"asks for {width:,} ids a row; this engine allows {limit:,}. "
                    "Ask for fewer, or raise max_ids_per_row.",
                )


def ids_in_a_row(view: View) -> dict[str, int]:
    """Returns how many ids each option of the view asks for in one row."""
    widths = {option: getattr(view, option) or 0 for option in NARROW_OPTIONS}
    if ids := gathered_ids(view):
        widths["gather"] = ids.shape[-1]
    return widths | {"next_ids": len(view.next_ids or ())}


_DEFAULTS = Settings()
