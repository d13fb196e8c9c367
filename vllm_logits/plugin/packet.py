"""One step's rows for one view, in one buffer, on their way from the worker to the front."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_logits.logits import dtype_name
from vllm_logits.views import Column

# The key of our entry in a worker's output, and the request id of the outputs that carry it on.
# Every real id has a random suffix, and vLLM ignores outputs for ids that it does not know.
CARRIER = "\0vllm-logits"
_ALIGNMENT = 64

Bytes = NDArray[np.uint8]


class Span(NamedTuple):
    """Rows `offset` to `offset + count` of a packet belong to one part of one request."""

    request_id: str
    part: str
    offset: int
    count: int  # type: ignore[assignment]
    position: int | None  # of the first row; generated rows simply follow the ones before


@dataclass
class Packet:
    """The buffer holds each array whole, one after the other.

    It is not a tensor because vLLM's daemon threads hold it last, and freeing a tensor there
    while Python exits aborts the process.
    """

    buffer: Bytes
    columns: dict[str, Column]
    num_rows: int
    vocab_size: int
    spans: list[Span]
    head_id: str | None = None

    @classmethod
    def allocate(
        cls,
        columns: dict[str, Column],
        num_rows: int,
        vocab_size: int,
        spans: list[Span],
        pinned: bool,
    ) -> "Packet":
        size = sum(_padded(num_rows * column.row_bytes) for column in columns.values())
        if pinned:
            buffer = torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()
        else:  # numpy asks for huge pages, which makes a large fresh buffer far cheaper to fill
            buffer = np.empty(size, np.uint8)
        return cls(buffer, columns, num_rows, vocab_size, spans)

    @property
    def is_pinned(self) -> bool:
        return isinstance(self.buffer.base, torch.Tensor)

    def arrays(self) -> dict[str, Bytes]:
        """Each array as `[rows, bytes a row]`. numpy slices ten times faster than torch."""
        return {name: self.buffer[at].reshape(self.num_rows, -1) for name, at in self._places()}

    def write(self, offset: int, arrays: dict[str, torch.Tensor]) -> None:
        """From a GPU this only queues the copies. An array may already be in its place."""
        for name, array in arrays.items():
            place = self.tensor(name)[offset : offset + len(array)]
            if place.data_ptr() != array.data_ptr():
                place.copy_(array, non_blocking=True)

    def tensor(self, name: str) -> torch.Tensor:
        # Copies into the pinned tensor itself keep torch from reusing it before they land.
        whole: Any = self.buffer.base if self.is_pinned else torch.from_numpy(self.buffer)
        dtype, shape = self.columns[name]
        return whole[dict(self._places())[name]].view(dtype).view(-1, *shape)

    def _places(self) -> Iterator[tuple[str, slice]]:
        begin = 0
        for name, column in self.columns.items():
            size = self.num_rows * column.row_bytes
            yield name, slice(begin, begin + size)
            begin += _padded(size)

    def header(self) -> dict[str, Any]:
        """All but the buffer, as plain data."""
        columns = {name: (dtype_name(c.dtype), c.shape) for name, c in self.columns.items()}
        return {
            "columns": columns,
            "num_rows": self.num_rows,
            "vocab_size": self.vocab_size,
            "head_id": self.head_id,
            "spans": [tuple(span) for span in self.spans],
        }

    @classmethod
    def from_header(cls, header: dict[str, Any], buffer: Bytes) -> "Packet":
        columns = {
            name: Column(getattr(torch, dtype), tuple(shape))
            for name, (dtype, shape) in header["columns"].items()
        }
        spans = [Span(*span) for span in header["spans"]]
        return cls(
            buffer, columns, header["num_rows"], header["vocab_size"], spans, header["head_id"]
        )


@dataclass
class Delivery:
    """All that a worker has for one step. `failures` maps request ids to causes."""

    packets: list[Packet] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)


def _padded(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT
