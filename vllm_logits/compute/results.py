"""Holds the results of a pass in one buffer on the host."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_logits.arrays import ARRAYS
from vllm_logits.compute.device import Workspace, aligned
from vllm_logits.compute.segments import DTYPE_ORDER, Segments
from vllm_logits.request.columns import Column, HeadShape, dtype_of

Bytes = bytearray | memoryview


class Layout(NamedTuple):
    """Says where the arrays lie in a buffer of results.

    A *block* is consecutive segments that have the same arrays, with the same size of row. If the
    requests differ only in their ids, temperatures or seeds, a pass is one block.

    Attributes:
        names: The arrays that any block has.
        bounds: `[blocks + 1]`, the index of each block's first segment, and then of all segments.
        offsets: `[blocks + 1, arrays]`, the byte at which each array begins and ends in each block.
        row_bytes: `[blocks, arrays]`, the size of a row, which is 0 if the block lacks the array.
    """

    names: list[str]
    bounds: list[int]
    offsets: list[list[int]]
    row_bytes: list[list[int]]

    def arrays(self, buffer: NDArray[np.uint8], block: int) -> dict[str, memoryview]:
        """Returns the bytes of each array that a block has, without a copy."""
        data, (begins, ends) = buffer.data, self.offsets[block : block + 2]
        places = zip(self.names, begins, ends, strict=True)
        return {name: data[begin:end] for name, begin, end in places if begin < end}


class Results:
    """A buffer that holds one array after another, each with its segments in order.

    So a chunk fills one contiguous run of each array, or one for each dtype that its views use.

    Attributes:
        buffer: The bytes. This is not a tensor, since a daemon thread of vLLM may hold the last
            reference, and freeing a tensor there while Python exits aborts the process.
    """

    def __init__(self, segments: Segments, head: HeadShape, workspace: Workspace) -> None:
        self.head, self._segments, self._staging = head, segments, workspace.staging
        row_bytes = segments.row_bytes(head)
        is_present = row_bytes.max(0) > 0
        self._names = list(itertools.compress(ARRAYS, is_present.tolist()))
        sizes = segments.array_bytes(head)[:, is_present]
        lengths = aligned(sizes.sum(0))
        # These three are `[segments, arrays]`, in bytes.
        self._row_bytes = row_bytes[:, is_present]
        self._ends = sizes.cumsum(0) + (lengths.cumsum() - lengths)
        self._begins = self._ends - sizes
        self.buffer = workspace.result_buffer(int(lengths.sum()))

    def layout(self) -> Layout:
        differs = (self._row_bytes[1:] != self._row_bytes[:-1]).any(1)
        firsts = [0, *(differs.nonzero()[0] + 1).tolist()]
        offsets = [*self._begins[firsts].tolist(), self._ends[-1].tolist()]
        bounds = [*firsts, len(self._segments)]
        return Layout(self._names, bounds, offsets, self._row_bytes[firsts].tolist())

    def places(self, rows: slice) -> dict[str, list[torch.Tensor]]:
        """Returns where these rows go in each array: a flat tensor for each dtype that they use.

        An aggregate's place is right only if the rows are those of the whole pass.
        """
        segments, data = self._segments, self.buffer.data
        found: dict[str, list[torch.Tensor]] = {name: [] for name in self._names}
        dtypes = segments.options["dtype"][segments.owners[rows]]
        cuts = (dtypes.searchsorted(np.arange(len(DTYPE_ORDER) + 1)) + rows.start).tolist()
        for option, (first, stop) in zip(DTYPE_ORDER, itertools.pairwise(cuts), strict=True):
            if first == stop:
                continue
            begins, ends = self._bytes_at(first, False), self._bytes_at(stop - 1, True)
            for name, begin, end in zip(self._names, begins, ends, strict=True):
                if begin < end:
                    dtype = dtype_of(name, option, self.head)
                    found[name].append(torch.frombuffer(data[begin:end], dtype=dtype))
        return found

    def write(self, values: torch.Tensor, runs: list[torch.Tensor]) -> None:
        """Writes an array to its `places`. `values` has, flat or by row, the rows that want it."""
        done = 0
        for run in runs:
            run = run.view(-1, *values.shape[1:]) if values.ndim > 1 else run
            own = values if len(runs) == 1 else values[done : (done := done + len(run))]
            if own.data_ptr() == run.data_ptr():  # The LM head or a kernel wrote it in place.
                continue
            if self._staging is None:
                run.copy_(own)
            else:
                self._staging.send(own.to(run.dtype), run.view(-1).view(torch.uint8).numpy())

    def _bytes_at(self, row: int, is_end: bool) -> list[int]:
        """Returns the byte of each array at which a row of the pass begins, or else ends."""
        index, within = self._segments.owners[row], self._segments.within[row] + is_end
        places = self._begins[index] + within * self._row_bytes[index]
        return np.minimum(places, self._ends[index]).tolist()  # An aggregate has only one row.


def as_rows(raw: NDArray[np.uint8] | Bytes, column: Column) -> torch.Tensor:
    """Views bytes as rows. The storage covers only them, so saving it leaves out their buffer."""
    if not len(raw):
        return torch.empty((0, *column.shape), dtype=column.dtype)
    flat = torch.frombuffer(raw, dtype=column.dtype)
    return flat.view(-1, *column.shape) if column.shape else flat
