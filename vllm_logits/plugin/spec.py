"""An admitted request's options, as they travel to the core and the workers."""

import dataclasses
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from vllm_logits.logits import dtype_name
from vllm_logits.params import LogitsParams, View, view_options
from vllm_logits.plugin import legacy
from vllm_logits.views import Column, value_dtype, view_columns

# Only admission writes this key of `extra_args`, so the other processes can trust it.
STAMP = "_vllm_logits"
# "legacy" holds dense rows for the 0.1 layout when the prompt view is something else.
PROMPT_PARTS = ("prompt", "legacy")
ONLY_TWO_ROUTES = (
    "is available only as a top-level field of /v1/completions and /v1/chat/completions, "
    "from vllm serve. Send the request there."
)
_DTYPE_FIELDS = ("dtype", "hidden_dtype")

serving_http = ContextVar("serving_http", default=False)


class StreamedParams(LogitsParams):
    """Asks for prompt rows as prefill proceeds, in outputs that have no completions."""


@dataclass(frozen=True)
class Spec:
    """What one sequence gets back.

    Attributes:
        views: By part. A `start` here is never negative, and a `sample` always has its seed.
        max_tokens: The most tokens that the sequence can generate.
        dtype: Of the model's logits.
        legacy_part: The part that fills `prompt_logprobs` in the 0.1 layout, if that is wanted.
        stream_prompt: See `StreamedParams`.
        mailbox: Where the request's front takes large packets.
    """

    views: dict[str, View]
    prompt_len: int
    max_tokens: int
    vocab_size: int
    dtype: torch.dtype
    hidden_size: int
    hidden_dtype: torch.dtype
    legacy_part: str | None = None
    stream_prompt: bool = False
    mailbox: str | None = None

    def positions(self, part: str) -> range:
        """The rows that the part can hold."""
        stop = self.prompt_len if part in PROMPT_PARTS else self.max_tokens
        return range(self.views[part].start, stop)

    def columns(self, part: str) -> dict[str, Column]:
        """The arrays that have a row for each position."""
        hidden = Column(self.hidden_dtype, (self.hidden_size,))
        return view_columns(self.views[part], self._logits_row(part), hidden)

    def pooled(self, part: str) -> Column | None:
        view, row = self.views[part], self._logits_row(part)
        return Column(value_dtype(view, row.dtype), row.shape) if view.max_pool else None

    def _logits_row(self, part: str) -> Column:
        dtype = torch.float32 if part == "processed" else self.dtype  # as the sampler works
        return Column(dtype, (self.vocab_size,))

    @property
    def has_prompt_rows(self) -> bool:
        return any(part in self.views for part in PROMPT_PARTS)

    def without_prompt(self) -> "Spec":
        views = {part: view for part, view in self.views.items() if part not in PROMPT_PARTS}
        return dataclasses.replace(self, views=views)

    def stamp(self, sampling_params: Any) -> None:
        """Gives the params a new `extra_args`, since the old one may be shared."""
        plain = vars(self) | {
            "views": {part: view_options(view) for part, view in self.views.items()},
            **{name: dtype_name(getattr(self, name)) for name in _DTYPE_FIELDS},
        }
        sampling_params.extra_args = {**(sampling_params.extra_args or {}), STAMP: plain}

    @classmethod
    def read(cls, sampling_params: Any) -> "Spec | None":
        if (plain := extra_args(sampling_params).get(STAMP)) is None:
            return None
        views = {part: View(**options) for part, options in plain["views"].items()}
        dtypes = {name: getattr(torch, plain[name]) for name in _DTYPE_FIELDS}
        return cls(**plain | dtypes | {"views": views})


def extra_args(params: Any) -> dict[str, Any]:
    """Empty for pooling requests, which have none."""
    return getattr(params, "extra_args", None) or {}


def asks(params: Any) -> bool:
    """Whether params that have not been admitted yet ask for logits."""
    return extra_args(params).get("logits") is not None or legacy_by_default(params)


def field_asks(http_request: Any) -> bool:
    return (getattr(http_request, "model_extra", None) or {}).get("logits") is not None


def legacy_by_default(params: Any) -> bool:
    """A server decides this itself, since most of its routes cannot carry the tensor."""
    wants_logprobs = getattr(params, "prompt_logprobs", None) is not None
    return wants_logprobs and legacy.is_default() and not serving_http.get()
