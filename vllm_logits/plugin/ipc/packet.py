"""A *packet*: the rows of one pass, as a worker sends them and as the front end reads them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from vllm_logits.compute.results import Layout
from vllm_logits.request.columns import HeadShape


class WeightIds(NamedTuple):
    """The fingerprints of the LM head, and of the final norm if the engine has found one."""

    head: str
    norm: str | None


class PacketHeader(msgspec.Struct, array_like=True):
    """Describes a packet's buffer. Each list has an entry for each segment, in the buffer's order.

    Attributes:
        part: The name of the part that all the rows belong to.
        weights: This is set if the step has hidden states or residuals.
        firsts: The number of each segment's first row. It is None for generated rows, which belong
            to the tokens of the same step. There may be more of those rows than tokens.
        file_id: This is set if the buffer was sent through the mailbox.
    """

    part: str
    head: HeadShape
    weights: WeightIds | None
    request_ids: list[str]
    firsts: list[int] | None
    counts: list[int]
    layout: Layout
    file_id: str | None = None


class Block(NamedTuple):
    """Segments whose rows have the same arrays, with the same sizes.

    Attributes:
        header: The header of their packet.
        arrays: The bytes of each array, with the rows of one segment after another.
        row_bytes: The size of a row of each array.
        buffer_bytes: The size of the memory that a slice of `arrays` would keep alive.
        request_ids, counts: Each segment's request, and its number of rows.
    """

    header: PacketHeader
    arrays: dict[str, memoryview]
    row_bytes: dict[str, int]
    buffer_bytes: int
    request_ids: list[str]
    counts: list[int]

    def cut(self, name: str, first: int, count: int) -> memoryview:
        """Returns `count` rows of an array, without a copy."""
        size = self.row_bytes[name]
        return self.arrays[name][first * size : (first + count) * size]

    def first_rows(self) -> Iterator[int]:
        return itertools.accumulate(self.counts[:-1], initial=0)


class Packet(msgspec.Struct):
    """One buffer of computed rows, which may belong to several requests."""

    header: PacketHeader
    buffer: NDArray[np.uint8]

    @property
    def is_whole(self) -> bool:
        return len(self.buffer) >= self.header.layout.offsets[-1][-1]

    def blocks(self) -> Iterator[Block]:
        header, layout = self.header, self.header.layout
        for number, (first, stop) in enumerate(itertools.pairwise(layout.bounds)):
            sizes = zip(layout.names, layout.row_bytes[number], strict=True)
            yield Block(
                header,
                layout.arrays(self.buffer, number),
                {name: size for name, size in sizes if size},
                len(self.buffer),
                header.request_ids[first:stop],
                header.counts[first:stop],
            )
