"""Holds the results of a pass in one buffer on the host."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_logits.compute.device import aligned, host_buffer
from vllm_logits.compute.plan import Piece, Segment
from vllm_logits.compute.staging import Staging
from vllm_logits.request.columns import Column, HeadShape, columns, row_bytes


class Results:
    """A buffer that holds one array after another, each with its segments in order.

    So a chunk fills one contiguous run of each array, or one for each dtype that its views use.

    Attributes:
        buffer: The bytes. This is not a tensor, since a daemon thread of vLLM may hold the last
            reference, and freeing a tensor there while Python exits aborts the process.
        offsets: For each segment, the byte at which each of its arrays begins.
    """

    def __init__(
        self, segments: Sequence[Segment], head: HeadShape, staging: Staging | None
    ) -> None:
        self.head, self._staging = head, staging
        self.offsets: list[dict[str, int]] = [{} for _ in segments]
        self._columns = [columns(segment.view.wanted, head) for segment in segments]
        self._row_bytes = [row_bytes(segment.view.wanted, head) for segment in segments]
        end = 0
        for name in dict.fromkeys(itertools.chain(*self._row_bytes)):
            for segment, own, offsets in zip(segments, self._row_bytes, self.offsets, strict=True):
                if name in own:
                    offsets[name], end = end, end + own[name] * segment.rows_of(name)
            end = aligned(end)
        self.buffer = host_buffer(end)
        self._bytes = torch.from_numpy(self.buffer)

    def write(self, name: str, values: torch.Tensor, pieces: Iterable[Piece]) -> None:
        """Writes the array `name`. `values` has, flat or by row, only the pieces that want it."""
        done = 0
        for run in self.runs(name, pieces):
            run = run.view(-1, *values.shape[1:])
            own = values[done : done + len(run)]
            done += len(run)
            if own.data_ptr() == run.data_ptr():  # The LM head wrote it in place.
                continue
            if self._staging is None:
                run.copy_(own)
            else:
                self._staging.send(own.to(run.dtype), run.view(-1).view(torch.uint8).numpy())

    def runs(self, name: str, pieces: Iterable[Piece]) -> list[torch.Tensor]:
        """Returns the place of the array `name` for consecutive pieces: a flat tensor per dtype."""
        runs = []
        having = (piece for piece in pieces if name in self.offsets[piece.index])
        for dtype, alike in itertools.groupby(having, lambda p: self._columns[p.index][name].dtype):
            first, *rest = alike
            last = rest[-1] if rest else first
            begin = self._byte(name, first.index, first.skipped)
            end = self._byte(name, last.index, last.skipped + last.size)
            runs.append(self._bytes[begin:end].view(dtype))
        return runs

    def _byte(self, name: str, index: int, row: int) -> int:
        return self.offsets[index][name] + row * self._row_bytes[index][name]


def as_rows(raw: NDArray[np.uint8] | memoryview, column: Column) -> torch.Tensor:
    """Views bytes as rows. The storage covers only them, so saving it leaves out their buffer."""
    if not len(raw):
        return torch.empty((0, *column.shape), dtype=column.dtype)
    flat = torch.frombuffer(raw, dtype=column.dtype)
    return flat.view(-1, *column.shape) if column.shape else flat
