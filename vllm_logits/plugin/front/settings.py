"""Engine-wide settings: `additional_config={"logits": {...}}`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_logits.params import OptionError, View, check_count, check_flag, check_names, refuse

_PATH = "additional_config.logits"
VIEWS = ("statistics", "top_k", "gather", "sample", "max_pool", "dense", "hidden")
_IDS_WITHOUT_DENSE = 256


@dataclass(frozen=True)
class Settings:
    """docs/http.md describes each."""

    max_request_bytes: int = 2 << 30
    max_inflight_bytes: int = 8 << 30
    stall_timeout_seconds: int = 60
    allowed_views: Sequence[str] = VIEWS
    max_ids_per_row: int | None = None
    always_return_token_ids: bool = False

    @classmethod
    def of(cls, vllm_config: Any) -> "Settings":
        extra = vllm_config.additional_config
        given = extra.get("logits") if isinstance(extra, Mapping) else None
        if given is None:
            return _DEFAULTS
        if not isinstance(given, Mapping):
            refuse(_PATH, 'a mapping of settings, such as {"max_request_bytes": 1000000}', given)
        check_names(given, [field.name for field in dataclasses.fields(cls)], _PATH)
        checks = {"allowed_views": _check_views, "always_return_token_ids": check_flag}
        values: dict[str, Any] = {
            name: checks.get(name, check_count)(f"{_PATH}.{name}", value)
            for name, value in given.items()
        }
        return cls(**values)

    def check_view(self, view: View) -> None:
        for option in VIEWS[1:]:
            if getattr(view, option) and option not in self.allowed_views:
                raise OptionError(
                    option,
                    f"is not allowed on this engine. Its allowed_views are {self.allowed_views}.",
                )
        # Without a limit, top_k or gather could fetch the dense rows that are not allowed.
        unset = math.inf if "dense" in self.allowed_views else _IDS_WITHOUT_DENSE
        limit = self.max_ids_per_row or unset
        widths = {"top_k": view.top_k, "gather": len(view.gather or ()), "sample": view.sample}
        for option, ids in widths.items():
            if ids and ids > limit:
                raise OptionError(
                    option,
                    f"asks for {ids:,} ids a row; this engine allows {limit:,}. "
                    "Ask for fewer, or raise max_ids_per_row.",
                )


def _check_views(option: str, value: Any) -> Sequence[str]:
    if not isinstance(value, list | tuple):
        refuse(option, f"a list of some of {', '.join(VIEWS)}", value)
    check_names(value, VIEWS, option)
    if "max_pool" in value and "dense" not in value:
        raise OptionError(option, "has max_pool but not dense, though one pooled row is dense.")
    return list(value)


_DEFAULTS = Settings()
