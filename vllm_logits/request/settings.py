"""Engine-wide settings: `additional_config={"logits": {...}}`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import PlainValidator

from vllm_logits.checks import OptionError, check_names, refuse
from vllm_logits.request import fields
from vllm_logits.request.fields import Count, Flag
from vllm_logits.request.options import View, gathered_ids

VIEWS = ("statistics", "top_k", "gather", "sample", "max_pool", "dense", "hidden")
_IDS_WITHOUT_DENSE = 256


def _check_views(value: Any) -> Sequence[str]:
    if not isinstance(value, list | tuple):
        refuse("", f"a list of some of {', '.join(VIEWS)}", value)
    check_names(value, VIEWS, "")
    if "max_pool" in value and "dense" not in value:
        raise OptionError("", "has max_pool but not dense, though one pooled row is dense.")
    return list(value)


@dataclass(frozen=True)
class Settings:
    """docs/http.md describes each."""

    max_request_bytes: Count = 2 << 30
    max_inflight_bytes: Count = 8 << 30
    stall_timeout_seconds: Count = 60
    allowed_views: Annotated[Sequence[str], PlainValidator(_check_views)] = VIEWS
    max_ids_per_row: Count | None = None
    always_return_token_ids: Flag = False
    serve_head: Flag = False

    def __post_init__(self) -> None:
        fields.validate(self)

    @classmethod
    def of(cls, vllm_config: Any) -> "Settings":
        extra = vllm_config.additional_config
        given = extra.get("logits") if isinstance(extra, Mapping) else None
        if given is None:
            return _DEFAULTS
        # Elsewhere None stands for the default. Here it could be meant as "no views" or "no limit".
        for name, value in given.items() if isinstance(given, Mapping) else ():
            if value is None:
                refuse(f"additional_config.logits.{name}", "given a value, or left out", value)
        expected = 'a mapping of settings, such as {"max_request_bytes": 1000000}'
        return fields.parse(cls, given, "additional_config.logits", expected)

    @property
    def ids_per_row(self) -> float:
        """Without a limit, top_k or gather could fetch the dense rows that are not allowed."""
        unset = math.inf if "dense" in self.allowed_views else _IDS_WITHOUT_DENSE
        return self.max_ids_per_row or unset

    def check_view(self, view: View) -> None:
        for option in VIEWS[1:]:
            if getattr(view, option) and option not in self.allowed_views:
                raise OptionError(
                    option,
                    f"is not allowed on this engine. Its allowed_views are {self.allowed_views}.",
                )
        limit, ids = self.ids_per_row, gathered_ids(view)
        widths: dict[str, Any]
        widths = {"top_k": view.top_k, "gather": ids and ids.shape[-1], "sample": view.sample}
        widths["next_ids"] = len(view.next_ids or ())
        for option, width in widths.items():
            if width and width > limit:
                raise OptionError(
                    option,
                    f"asks for {width:,} ids a row; this engine allows {limit:,}. "
                    "Ask for fewer, or raise max_ids_per_row.",
                )


_DEFAULTS = Settings()
