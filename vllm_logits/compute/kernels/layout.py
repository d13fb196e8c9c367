"""The types of the kernels' arguments and results."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_logits.arrays import ARRAYS


class Ragged(NamedTuple):
    """The layout of a flat array in which each row has its own number of values.

    Attributes:
        counts: `[R]`, the number of values in each row, on the host.
        offsets: `[R + 1]` int64, on the device. Row r runs from `offsets[r]` to `offsets[r + 1]`.
    """

    counts: NDArray[np.int64]
    offsets: torch.Tensor

    @classmethod
    def uniform(cls, rows: int, count: int, device: torch.device) -> "Ragged":
        return cls(np.full(rows, count), torch.arange(rows + 1, device=device) * count)

    @property
    def total(self) -> int:
        return int(self.counts.sum())


def offsets_of(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Returns `[N + 1]`: where each of N runs of these lengths begins, and where the last ends."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=offsets[1:])
    return offsets


class Groups(NamedTuple):
    """Rows `firsts[g]` to `stops[g]` are pooled into row `slots[g]`. All are `[G]` int64."""

    firsts: torch.Tensor
    stops: torch.Tensor
    slots: torch.Tensor


class Reduction(NamedTuple):
    """The result of `reduce`. The top ids and logits are ragged, and the rest are `[R]`.

    `Logits` describes the arrays. Here `tail_logprobs` is also NaN for a row without a top k.
    """

    top_ids: torch.Tensor
    top_logits: torch.Tensor
    tail_logprobs: torch.Tensor
    target_logits: torch.Tensor
    target_ranks: torch.Tensor
    logsumexp: torch.Tensor
    entropy: torch.Tensor

    @classmethod
    def empty(cls, logits: torch.Tensor, top: Ragged) -> "Reduction":
        rows, total = len(logits), top.total
        arrays = map(ARRAYS.__getitem__, cls._fields)
        return cls(*(logits.new_empty(total if x.shape else rows, dtype=x.dtype) for x in arrays))
