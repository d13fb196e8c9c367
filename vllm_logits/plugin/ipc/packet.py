"""A *packet*: the rows of one pass, as a worker sends them and as the front end reads them."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from vllm_logits.compute.results import Layout
from vllm_logits.request.columns import HeadShape

Sizes = tuple[tuple[str, int], ...]  # This has the name of each array, and the bytes in its rows.


class PacketHeader(msgspec.Struct, array_like=True):
    """Describes a packet's buffer. Each list has an entry for each segment, in the buffer's order.

    Attributes:
        part: The name of the part that all the rows belong to.
        firsts: The number of each segment's first row. It is None for generated rows, which belong
            to the tokens of the same step. There may be more of those rows than tokens.
        file_id: This is set if the buffer was sent through the mailbox.
    """

    part: str
    head: HeadShape
    head_id: str | None
    request_ids: list[str]
    firsts: list[int] | None
    counts: list[int]
    layout: Layout
    file_id: str | None = None


@dataclass
class Packet:
    """One buffer of computed rows, which may belong to several requests."""

    header: PacketHeader
    buffer: NDArray[np.uint8]

    def slices(self) -> Iterator["Slice"]:
        """Returns the place of each segment, in the order of the header's lists."""
        layout, found = self.header.layout, []
        bounds = itertools.pairwise([*layout.firsts, len(self.header.counts)])
        for number, (first, stop) in enumerate(bounds):
            counts = self.header.counts[first:stop]
            offsets = {name: each[number] for name, each in layout.offsets.items()}
            block = itertools.repeat(Block(self, offsets, sum(counts)))
            rows = itertools.accumulate(counts, initial=0)
            found.append(zip(block, itertools.count(), rows, counts))
        return itertools.chain(*found)


class Block:
    """The segments of a packet whose rows have the same arrays and sizes. See `Layout`."""

    def __init__(self, packet: Packet, offsets: dict[str, int], num_rows: int) -> None:
        self.head, self.head_id = packet.header.head, packet.header.head_id
        self.packet_bytes = len(packet.buffer)
        self._data = packet.buffer.data  # A memoryview is faster to slice than an array.
        self._offsets, self._num_rows = offsets, num_rows
        self._records: memoryview | None = None

    def cut(self, name: str, first: int, count: int, row_bytes: int) -> memoryview:
        """Returns `count` rows of an array, without a copy."""
        begin, size = self._offsets[name] + first * row_bytes, count * row_bytes
        if len(raw := self._data[begin : begin + size]) < size:
            raise ValueError(f"the packet that holds its {name} is cut short")
        return raw

    @functools.cached_property
    def target_ids(self) -> list[int]:
        return self.cut("target_ids", 0, self._num_rows, 8).cast("q").tolist()

    def records(self, sizes: Sizes) -> memoryview:
        """Returns the block as *records*, each of which holds one row of every array.

        They are made once for all the block's requests, which then take their rows in one slice.
        """
        if self._records is None:
            rows = self._num_rows
            arrays = [np.asarray(self.cut(name, 0, rows, size)) for name, size in sizes]
            self._records = np.hstack([array.reshape(rows, -1) for array in arrays]).ravel().data
        return self._records


# This is a segment's block, its index and its first row within that block, and its number of rows.
Slice = tuple[Block, int, int, int]
