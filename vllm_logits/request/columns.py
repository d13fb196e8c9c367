"""Works out the type and size of each array of a view, before any of them is computed."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import torch

from vllm_logits.arrays import AGGREGATES, ARRAYS, Wanted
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
    """The dtype and width of the LM head's input and of its output."""

    hidden: Column
    logits: Column

    @classmethod
    def of(
        cls, hidden_size: int, vocab_size: int, dtype: torch.dtype, head_dtype: torch.dtype
    ) -> "HeadShape":
        """`dtype` is the type of the hidden states, and `head_dtype` is the type of the logits."""
        return cls(Column(dtype, (hidden_size,)), Column(head_dtype, (vocab_size,)))

    @property
    def vocab_size(self) -> int:
        return self.logits.shape[0]


@functools.lru_cache(maxsize=4096)
def columns(wanted: Wanted, head: HeadShape) -> Mapping[str, Column]:
    """Returns the column of each array of a view, by name. An aggregate counts as a single row."""
    options = wanted._asdict()
    sizes: dict[str, tuple[int, ...]]
    sizes = {name: (len(x) if isinstance(x, tuple) else x,) for name, x in options.items()}
    sizes |= {"vocab_size": head.logits.shape, "hidden_size": head.hidden.shape}
    found = {}
    for name, array in ARRAYS.items():
        if options[array.option] if array.option else wanted.needs_head or not array.needs_head:
            shape = tuple(n for each in array.shape for n in sizes[each])
            found[name] = Column(dtype_of(name, wanted.dtype, head), shape)
    return found


def dtype_of(name: str, chosen: str | None, head: HeadShape) -> torch.dtype:
    """Returns the dtype of the array `name`, in a view whose option `dtype` is `chosen`."""
    array = ARRAYS[name]
    source = head.logits if array.needs_head else head.hidden
    return array.dtype or (VALUE_DTYPES[chosen] if chosen else source.dtype)


@functools.lru_cache(maxsize=4096)
def row_bytes(wanted: Wanted, head: HeadShape) -> Mapping[str, int]:
    return {name: column.row_bytes for name, column in columns(wanted, head).items()}


@functools.lru_cache(maxsize=4096)
def result_bytes(wanted: Wanted, head: HeadShape) -> tuple[int, int]:
    """Returns the bytes that a result takes for each row, and those it takes once (aggregates)."""
    sizes = row_bytes(wanted, head)
    once = sum(sizes.get(name, 0) for name in AGGREGATES)
    return sum(sizes.values()) - once, once


def encode(message: Any) -> bytes:
    """Encodes a message as MessagePack, and writes each torch dtype as its name."""
    return msgspec.msgpack.encode(message, enc_hook=dtype_name)


def decoder(kind: type[Any]) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=lambda _, name: getattr(torch, name))
