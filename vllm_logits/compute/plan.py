"""Groups segments into passes, and cuts each pass into chunks that fit bounded memory.

A *pass* is the segments that share a result buffer. A *chunk* is the rows of a pass that go through
the LM head together. The plan depends only on the specs and the budget, so all tensor-parallel
ranks make the same one.
"""

from collections.abc import Iterator
from typing import TypeVar

import numpy as np

from vllm_logits.compute.budget import DEFAULT, MAX_CHUNK_ROWS, Budget, pooled_bytes
from vllm_logits.compute.segments import NO_LENS, Segments

# A segment this large gets a buffer of its own, which its result can keep without a copy.
OWN_BUFFER_BYTES = 32 << 20
# Smaller segments share a buffer of at most this size. If its allocation fails, they all fail.
_SHARED_BUFFER_BYTES = 256 << 20

_S = TypeVar("_S", bound=Segments)


def passes(segments: _S, budget: Budget = DEFAULT) -> list[_S]:
    """Groups the segments into passes, each in the order of `DTYPE_ORDER` and then of size.

    There is more than one pass only if the results are large, if the rows differ in kind, or if the
    running maxima of `max_pool`, which stay on the device, would exceed their budget.
    """
    options, dtypes = segments.options, segments.options["dtype"]
    # The kinds are rows of the real logits, rows of a lens, and rows that skip the LM head.
    kinds = np.where(options["needs_head"], options["lens"] != NO_LENS, 2)
    sizes, pool_slots = segments.array_bytes(segments.head).sum(1), segments.pool_slots
    most_slots = min(MAX_CHUNK_ROWS, budget.pooled // pooled_bytes(segments.head.logits))
    found, left = [], np.lexsort((sizes, kinds))
    while len(left):
        # In this order, each condition holds for the first few segments and for no later one.
        fits = (kinds[left] == kinds[left[0]]) & (sizes[left] < OWN_BUFFER_BYTES)
        fits &= sizes[left].cumsum() <= _SHARED_BUFFER_BYTES
        fits &= pool_slots[left].cumsum() <= most_slots
        count = max(1, np.count_nonzero(fits))
        own, left = left[:count], left[count:]
        found.append(segments.take(own[dtypes[own].argsort(kind="stable")]))
    return found


def chunks(segments: Segments, budget: Budget = DEFAULT) -> Iterator[slice]:
    """Yields the rows of each chunk of a pass."""
    working_bytes, first = segments.options["working_bytes"], 0
    while len(owners := segments.owners[first : first + MAX_CHUNK_ROWS]):
        count = max(1, int(working_bytes[owners].cumsum().searchsorted(budget.chunk, "right")))
        yield slice(first, first := first + count)


def pieces(segments: Segments, chunk: slice) -> Iterator[tuple[int, slice]]:
    """Yields the index of each segment that has rows in the chunk, and those rows."""
    for index in range(segments.owners[chunk.start], segments.owners[chunk.stop - 1] + 1):
        first, stop = segments.starts[index : index + 2].tolist()
        yield index, slice(max(first, chunk.start), min(stop, chunk.stop))
