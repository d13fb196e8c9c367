"""What a view makes of rows of logits, and how large that is."""

import dataclasses
import math
import secrets
from typing import NamedTuple

import torch

from vllm_logits import kernels
from vllm_logits.kernels import sampling
from vllm_logits.params import VALUE_DTYPES, OptionError, View


class Column(NamedTuple):
    """The type of one array of a result, and the shape of each of its rows."""

    dtype: torch.dtype
    shape: tuple[int, ...] = ()

    @classmethod
    def of(cls, array: torch.Tensor) -> "Column":
        return cls(array.dtype, tuple(array.shape[1:]))

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


_CHUNK_ROWS, _CHUNK_LOGITS = 256, 48 << 20
_STATISTICS = {
    "target_logits": Column(torch.float32),
    "target_ranks": Column(torch.int32),
    "logsumexp": Column(torch.float32),
    "entropy": Column(torch.float32),
}


def check_vocabulary(view: View, vocab_size: int) -> None:
    """Refuse a view that reaches outside a vocabulary of this size."""
    if view.top_k and view.top_k > vocab_size:
        raise OptionError(
            "top_k",
            f"is {view.top_k:,}, but the vocabulary has {vocab_size:,} tokens. "
            "Lower it, or ask for dense.",
        )
    if view.gather and max(view.gather) >= vocab_size:
        raise OptionError(
            "gather",
            f"holds the id {max(view.gather)}, but this model's ids end at {vocab_size - 1}. "
            "Take the ids from this model's tokenizer.",
        )


def fix_seed(view: View) -> View:
    if view.sample and view.seed is None:
        return dataclasses.replace(view, seed=secrets.randbits(63))
    return view


def chunk_rows(vocab_size: int) -> int:
    """Enough rows to keep the head's product compute-bound, in bounded memory."""
    return max(1, min(_CHUNK_ROWS, _CHUNK_LOGITS // vocab_size))


def value_dtype(view: View, computed: torch.dtype) -> torch.dtype:
    return VALUE_DTYPES[view.dtype] if view.dtype else computed


def view_columns(view: View, logits: Column, hidden: Column) -> dict[str, Column]:
    """The arrays that `apply_view` returns, given a row of logits and one of hidden states."""
    dtype = value_dtype(view, logits.dtype)
    columns = {}
    if view.dense:
        columns["dense"] = Column(dtype, logits.shape)
    if view.top_k:
        columns["top_ids"] = Column(torch.int32, (view.top_k,))
        columns["top_logits"] = Column(dtype, (view.top_k,))
    if view.gather:
        columns["gathered"] = Column(dtype, (len(view.gather),))
    if view.sample:
        columns["sample_ids"] = Column(torch.int32, (view.sample,))
    if view.hidden:
        columns["hidden"] = Column(value_dtype(view, hidden.dtype), hidden.shape)
    columns["target_ids"] = Column(torch.int64)
    return columns | _STATISTICS if view.needs_head else columns


def apply_view(
    view: View,
    logits: torch.Tensor | None,
    target_ids: torch.Tensor,
    hidden: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
    seeds: torch.Tensor | None = None,
) -> dict[str, torch.Tensor]:
    """The arrays of `[R, V]` logits that have a row each, on their device, without waiting for it.

    `hidden` is needed if the view has it, and `positions` if it samples. `seeds` replace its seed.
    """
    arrays = {"target_ids": target_ids}
    if view.hidden and hidden is not None:
        arrays["hidden"] = hidden.to(value_dtype(view, hidden.dtype))
    if logits is None or not view.needs_head:
        return arrays
    check_vocabulary(view, logits.shape[1])
    dtype = value_dtype(view, logits.dtype)
    arrays |= kernels.reduce(logits, target_ids, view.top_k or 0, view.temperature).arrays()
    if view.dense:
        arrays["dense"] = logits.to(dtype)
    if view.top_k:
        arrays["top_logits"] = arrays["top_logits"].to(dtype)
    if view.gather:
        ids = upload(torch.tensor(view.gather), logits.device)
        arrays["gathered"] = logits.index_select(1, ids).to(dtype)
    if view.sample and positions is not None:
        seeds = torch.full_like(positions, view.seed or 0) if seeds is None else seeds
        arrays["sample_ids"] = sampling.draw(
            logits, view.sample, view.temperature, seeds, positions
        )
    return arrays


def upload(array: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Queue a copy to `device`. From pageable memory, the copy could wait for the device."""
    return array if device.type == "cpu" else array.pin_memory().to(device, non_blocking=True)
