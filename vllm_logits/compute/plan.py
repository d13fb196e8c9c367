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
_CHUNK_ROWS, _CHUNK_LOGITS = 256, 48 << 20
# The most values of top_k, gather and sample in a chunk. Where torch finds the top k, each of
# those takes as much memory as 16 of the others.
_CHUNK_VALUES, _TOP_K_WEIGHT = 12 << 20, 16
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
    """One for all that need the head, one for hidden states alone, and one for each large one."""
    with_head: list[_S] = []
    without_head: list[_S] = []
    large = []
    for segment in segments:
        wanted = segment.view.wanted
        sizes = row_bytes(wanted, segment.head)
        pooled_once = sizes.get("pooled", 0) * (segment.count - segment.rows_of("pooled"))
        if sum(sizes.values()) * segment.count - pooled_once >= OWN_BUFFER_BYTES:
            large.append([segment])
        else:
            (with_head if wanted.needs_head else without_head).append(segment)
    for shared in (with_head, without_head):
        shared.sort(key=lambda segment: _DTYPE_ORDER[segment.view.wanted.dtype])
    return [each for each in (with_head, without_head, *large) if each]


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
            room = min(most_rows - rows, (_CHUNK_VALUES - values) // weight)
            if room <= 0 and pieces:
                yield Chunk(slice(first, first := first + rows), pieces)
                pieces, rows, values = [], 0, 0
                continue
            size = min(max(1, room), segment.count - done)
            pieces.append(Piece(index, segment, done, size))
            done, rows, values = done + size, rows + size, values + size * weight
    if pieces:
        yield Chunk(slice(first, first + rows), pieces)
