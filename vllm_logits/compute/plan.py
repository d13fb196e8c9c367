"""Orders the wanted rows into passes, and cuts a pass into chunks that fit bounded memory.

The plan depends on the specs alone, so every tensor-parallel rank makes the same one.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from vllm_logits.request.columns import HeadShape, row_bytes
from vllm_logits.request.spec import ViewSpec

# A segment this large gets a buffer of its own, which its result can keep without a copy.
OWN_BUFFER_BYTES = 32 << 20
# Smaller segments share a buffer of at most this size, and fail together if it cannot be had.
_SHARED_BUFFER_BYTES = 256 << 20
_CHUNK_ROWS, _CHUNK_LOGITS = 256, 48 << 20
# The most values of top_k, gather and sample in a chunk. Where torch finds the top k, each of
# those takes as much memory as 16 of the others.
CHUNK_VALUES, _TOP_K_WEIGHT = 12 << 20, 16
# Wider types come first, so that a narrower one never leaves them misaligned in the buffer.
_DTYPE_ORDER = {"float32": 0, None: 1, "bfloat16": 2, "float16": 3}


@dataclass(slots=True, eq=False)
class Segment:
    """Rows `first` to `first + count` of one view.

    Attributes:
        pools_each_row: Gives `pooled` a row for each row, rather than one for the segment.
    """

    view: ViewSpec
    head: HeadShape
    first: int
    count: int
    pools_each_row: bool

    @property
    def bytes(self) -> int:
        sizes = row_bytes(self.view.wanted, self.head)
        pooled_once = sizes.get("pooled", 0) * (self.count - self.rows_of("pooled"))
        return sum(sizes.values()) * self.count - pooled_once

    def rows_of(self, array: str) -> int:
        return self.count if array != "pooled" or self.pools_each_row else 1


class Piece(NamedTuple):
    """The part of a pass's segment `index` that lies in one chunk: `size` rows after `skipped`."""

    index: int  # type: ignore[assignment]
    segment: Segment
    skipped: int
    size: int


class Chunk(NamedTuple):
    """`rows` counts through all the segments of the pass."""

    rows: slice
    pieces: list[Piece]

    def split(self) -> Iterator["Chunk"]:
        first = self.rows.start
        for piece in self.pieces:
            yield Chunk(slice(first, first := first + piece.size), [piece])


_S = TypeVar("_S", bound=Segment)


def passes(segments: Iterable[_S]) -> list[list[_S]]:
    """Segments that share a buffer. There is more than one pass only if results are large, or if
    some rows need no head. `pooled` stays on the device, so it has at most a chunk's rows.
    """
    found: list[list[_S]] = []
    sized = sorted(((segment.bytes, segment) for segment in segments), key=lambda pair: pair[0])
    for needs_head in (True, False):
        room = slots = 0
        for size, segment in sized:
            if segment.view.wanted.needs_head == needs_head:
                pooled = segment.rows_of("pooled") if segment.view.wanted.max_pool else 0
                if size > room or size >= OWN_BUFFER_BYTES or pooled > slots:
                    found.append([])
                    room, slots = _SHARED_BUFFER_BYTES, chunk_rows(segment.head.vocab_size)
                found[-1].append(segment)
                room, slots = room - size, max(0, slots - pooled)
    return [sorted(each, key=lambda s: _DTYPE_ORDER[s.view.wanted.dtype]) for each in found]


def needs_head(segments: Sequence[Segment]) -> bool:
    """All the segments of a pass agree on this."""
    return segments[0].view.wanted.needs_head


def chunk_rows(vocab_size: int) -> int:
    """Enough rows to keep the head's product compute-bound, in bounded memory."""
    return max(1, min(_CHUNK_ROWS, _CHUNK_LOGITS // vocab_size))


def chunks(segments: Sequence[Segment]) -> Iterator[Chunk]:
    most_rows = chunk_rows(segments[0].head.vocab_size)
    pieces: list[Piece] = []
    first = rows = values = 0
    for index, segment in enumerate(segments):
        wanted, done = segment.view.wanted, 0
        weight = 1 + _TOP_K_WEIGHT * wanted.top_k + wanted.gather + wanted.sample
        while done < segment.count:
            room = min(most_rows - rows, (CHUNK_VALUES - values) // weight)
            if room <= 0 and pieces:
                yield Chunk(slice(first, first := first + rows), pieces)
                pieces, rows, values = [], 0, 0
                continue
            size = min(max(1, room), segment.count - done)
            pieces.append(Piece(index, segment, done, size))
            done, rows, values = done + size, rows + size, values + size * weight
    if pieces:
        yield Chunk(slice(first, first + rows), pieces)
