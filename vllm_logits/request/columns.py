"""The arrays that a view returns: their names, types and sizes, known before any is computed."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import torch

from vllm_logits.checks import VALUE_DTYPES
from vllm_logits.logits import dtype_name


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


class HeadShape(NamedTuple):
    """A row of the head's input, and a row of its output."""

    hidden: Column
    logits: Column

    @property
    def vocab_size(self) -> int:
        return self.logits.shape[0]


class Wanted(NamedTuple):
    """The options of a view that decide its arrays. A width of 0 leaves that array out."""

    dense: bool = False
    top_k: int = 0
    gather: int = 0
    sample: int = 0
    max_pool: bool = False
    hidden: bool = False
    dtype: str | None = None
    needs_head: bool = True


_STATISTICS = {
    "target_logits": Column(torch.float32),
    "target_ranks": Column(torch.int32),
    "logsumexp": Column(torch.float32),
    "entropy": Column(torch.float32),
}


@functools.lru_cache(maxsize=4096)
def columns(wanted: Wanted, head: HeadShape) -> Mapping[str, Column]:
    """A result has one row of "pooled", and a row of each other array for each position."""
    asked = VALUE_DTYPES[wanted.dtype] if wanted.dtype else None
    dtype, found = asked or head.logits.dtype, {}
    if wanted.dense:
        found["dense"] = Column(dtype, head.logits.shape)
    if wanted.top_k:
        found["top_ids"] = Column(torch.int32, (wanted.top_k,))
        found["top_logits"] = Column(dtype, (wanted.top_k,))
    if wanted.gather:
        found["gathered"] = Column(dtype, (wanted.gather,))
    if wanted.sample:
        found["sample_ids"] = Column(torch.int32, (wanted.sample,))
    if wanted.max_pool:
        found["pooled"] = Column(dtype, head.logits.shape)
    if wanted.hidden:
        found["hidden"] = Column(asked or head.hidden.dtype, head.hidden.shape)
    found["target_ids"] = Column(torch.int64)
    return found | _STATISTICS if wanted.needs_head else found


@functools.lru_cache(maxsize=4096)
def row_bytes(wanted: Wanted, head: HeadShape) -> Mapping[str, int]:
    return {name: column.row_bytes for name, column in columns(wanted, head).items()}


def encode(message: Any) -> bytes:
    """MessagePack, in which a column's dtype is its name."""
    return msgspec.msgpack.encode(message, enc_hook=dtype_name)


def decoder(kind: type[Any]) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=lambda _, name: getattr(torch, name))
