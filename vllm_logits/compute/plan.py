"""Groups the wanted rows into passes, and cuts each pass into chunks that fit bounded memory.

A *segment* is the rows of one part of one request in one engine step. A *pass* is the segments that
share a result buffer. A *chunk* is the rows of a pass that go through the LM head together. The
plan depends only on the specs and the budget, so all tensor-parallel ranks make the same one.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from vllm_logits.arrays import AGGREGATES
from vllm_logits.compute.budget import DEFAULT, MAX_CHUNK_ROWS, Budget, pooled_bytes, working_bytes
from vllm_logits.request.columns import HeadShape, result_bytes
from vllm_logits.request.spec import ViewSpec

# A segment this large gets a buffer of its own, which its result can keep without a copy.
OWN_BUFFER_BYTES = 32 << 20
# Smaller segments share a buffer of at most this size. If its allocation fails, they all fail.
_SHARED_BUFFER_BYTES = 256 << 20
# Wider types come first, so that a narrower one never leaves them misaligned in the buffer.
_DTYPE_ORDER = {"float32": 0, None: 1, "bfloat16": 2, "float16": 3}


@dataclass(slots=True, eq=False)
class Segment:
    """Rows `first` to `first + count` of one view.

    Attributes:
        pools_each_row: Leaves aggregates such as `pooled` unreduced, for the front end to reduce.
    """

    view: ViewSpec
    head: HeadShape
    first: int
    count: int
    pools_each_row: bool

    @property
    def bytes(self) -> int:
        per_row, once = result_bytes(self.view.wanted, self.head)
        return per_row * self.count + once * (self.count if self.pools_each_row else 1)

    @property
    def pool_slots(self) -> int:
        """The number of rows of running maxima that the segment keeps on the device."""
        return self.rows_of("pooled") if self.view.wanted.max_pool else 0

    def rows_of(self, array: str) -> int:
        return 1 if array in AGGREGATES and not self.pools_each_row else self.count


class Piece(NamedTuple):
    """The rows of segment `index` that lie in one chunk: `size` rows, after the first `skipped`."""

    index: int  # type: ignore[assignment]
    segment: Segment
    skipped: int
    size: int


class Chunk(NamedTuple):
    """Rows that are computed together. `rows` indexes the pass's segments, laid end to end."""

    rows: slice
    pieces: list[Piece]

    def split(self) -> Iterator["Chunk"]:
        first = self.rows.start
        for piece in self.pieces:
            yield Chunk(slice(first, first := first + piece.size), [piece])


_S = TypeVar("_S", bound=Segment)


def passes(segments: Iterable[_S], budget: Budget = DEFAULT) -> list[list[_S]]:
    """Groups the segments into passes.

    There is more than one pass only if the results are large, if some rows do not need the LM head,
    or if the running maxima of `max_pool`, which stay on the device, would exceed their budget.
    """
    found: list[list[_S]] = []
    sized = sorted(((segment.bytes, segment) for segment in segments), key=lambda pair: pair[0])
    for needs_head in (True, False):
        room = slots = 0
        for size, segment in sized:
            if segment.view.wanted.needs_head == needs_head:
                pooled = segment.pool_slots
                if size > room or size >= OWN_BUFFER_BYTES or pooled > slots:
                    found.append([])
                    room = _SHARED_BUFFER_BYTES
                    slots = min(MAX_CHUNK_ROWS, budget.pooled // pooled_bytes(segment.head.logits))
                found[-1].append(segment)
                room, slots = room - size, max(0, slots - pooled)
    return [sorted(each, key=lambda s: _DTYPE_ORDER[s.view.wanted.dtype]) for each in found]


def needs_head(segments: Sequence[Segment]) -> bool:
    """Returns whether a pass runs the LM head. All its segments agree on that."""
    return segments[0].view.wanted.needs_head


def chunks(segments: Sequence[Segment], budget: Budget = DEFAULT) -> Iterator[Chunk]:
    pieces: list[Piece] = []
    first = rows = used = 0
    for index, segment in enumerate(segments):
        per_row, done = working_bytes(segment.view.wanted, segment.head), 0
        while done < segment.count:
            room = min(MAX_CHUNK_ROWS - rows, (budget.chunk - used) // per_row)
            if room <= 0 and pieces:
                yield Chunk(slice(first, first := first + rows), pieces)
                pieces, rows, used = [], 0, 0
                continue
            size = min(max(1, room), segment.count - done)
            pieces.append(Piece(index, segment, done, size))
            done, rows, used = done + size, rows + size, used + size * per_row
    if pieces:
        yield Chunk(slice(first, first + rows), pieces)
