"""What a view makes of rows of logits, and how large that is."""

import dataclasses
import math
from typing import NamedTuple

import torch

from vllm_logits import kernels
from vllm_logits.logits import Logits
from vllm_logits.params import VALUE_DTYPES, OptionError, View


class Column(NamedTuple):
    """The type of one array of a result, and the shape of each of its rows."""

    dtype: torch.dtype
    shape: tuple[int, ...] = ()

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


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


def view_columns(view: View, vocab_size: int, model_dtype: torch.dtype) -> dict[str, Column]:
    """The arrays that `apply_view` returns."""
    dtype = VALUE_DTYPES[view.dtype] if view.dtype else model_dtype
    columns = {}
    if view.dense:
        columns["dense"] = Column(dtype, (vocab_size,))
    if view.top_k:
        columns["top_ids"] = Column(torch.int32, (view.top_k,))
        columns["top_logits"] = Column(dtype, (view.top_k,))
    if view.gather:
        columns["gathered"] = Column(dtype, (len(view.gather),))
    return columns | {
        "target_ids": Column(torch.int64),
        "target_logits": Column(torch.float32),
        "target_ranks": Column(torch.int32),
        "logsumexp": Column(torch.float32),
        "entropy": Column(torch.float32),
    }


def apply_view(view: View, logits: torch.Tensor, target_ids: torch.Tensor) -> Logits:
    """Reduce `[R, V]` logits on their own device, without waiting for it."""
    check_vocabulary(view, logits.shape[1])
    dtype = VALUE_DTYPES[view.dtype] if view.dtype else logits.dtype
    result = kernels.reduce(logits, target_ids, view.top_k or 0, view.temperature)
    gathered = None
    if view.gather:
        gathered = logits.index_select(1, upload(torch.tensor(view.gather), logits.device))
    return dataclasses.replace(
        result,
        dense=logits.to(dtype) if view.dense else None,
        top_logits=None if result.top_logits is None else result.top_logits.to(dtype),
        gathered=None if gathered is None else gathered.to(dtype),
    )


def upload(array: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Queue a copy to `device`. From pageable memory, the copy could wait for the device."""
    return array if device.type == "cpu" else array.pin_memory().to(device, non_blocking=True)
