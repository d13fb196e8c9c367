"""The definition of the kernels, in plain torch, for any device. It never waits for the device."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_logits.compute.device import upload
from vllm_logits.compute.kernels.layout import Groups, Ragged, Reduction, offsets_of
from vllm_logits.logits import NO_TARGET

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_VALUES_AT_ONCE = 1 << 18  # Each value needs about 100 bytes of temporaries.
_SMALL_TOP_K = 2048


def reduce(
    logits: torch.Tensor,
    target_ids: torch.Tensor,
    temperatures: torch.Tensor,
    top: Ragged,
    precision: torch.dtype = torch.float32,
) -> Reduction:
    """Returns each row's statistics and top k. Sums are computed and returned in `precision`.

    Args:
        logits: `[R, V]`.
        target_ids: `[R]` int64, each in the vocabulary or -100.
        temperatures: `[R]` float32.
        top: Each row's k, from 0 to V.
    """
    result = Reduction.empty(logits, top)
    fill_top(logits, top, np.flatnonzero(top.counts), result)
    target = logits.gather(1, target_ids.clamp(min=0)[:, None])
    target = target.masked_fill(target_ids[:, None] == NO_TARGET, math.nan)
    logsumexp, entropy = _softmax_statistics(logits, temperatures.to(precision))
    return result._replace(
        tail_logprobs=_tail_logprobs(logits, temperatures.to(precision), top, result.top_ids),
        target_logits=target[:, 0].float(),
        target_ranks=(logits >= target).sum(1, dtype=torch.int32),
        logsumexp=logsumexp,
        entropy=entropy,
    )


def gather(
    logits: torch.Tensor,
    ids: torch.Tensor,
    id_starts: torch.Tensor,
    layout: Ragged,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns the logits of each row's ids, which begin at `ids[id_starts[r]]`. -1 gives -inf."""
    gathered = logits.new_empty(layout.total) if out is None else out
    for piece, rows, places in _pieces(layout):
        tokens = ids[id_starts[rows] + places]
        gathered[piece] = logits[rows, tokens.clamp(min=0)].masked_fill(tokens < 0, -math.inf)
    return gathered


def draw(
    masses: torch.Tensor, seeds: torch.Tensor, positions: torch.Tensor, layout: Ragged
) -> torch.Tensor:
    """Draws int32 ids with replacement, in proportion to `[R, V]` masses. NaN rows give -100.

    A draw walks down a binary tree of the masses, with a fresh random number at each level.
    Logits differ in their last bits from one batch to another. Inverting one cumulative sum would
    let that shift every draw in the tail; here it changes only a draw that is at a branch's edge.
    """
    levels = []
    while masses.shape[1] > 1:
        levels.append(masses)
        lefts, rights = masses[:, 0::2], masses[:, 1::2]
        masses = lefts.clone()
        masses[:, : rights.shape[1]] += rights

    streams = _mix(_mix(seeds + _GOLDEN) + positions)
    ids = masses.new_empty(layout.total, dtype=torch.int32)
    for piece, rows, places in _pieces(layout):
        state = _mix(streams[rows] + places)
        node = torch.zeros_like(state)
        for level in reversed(levels):
            state += _GOLDEN
            uniform = (_shift_right(_mix(state), 24).double() + 0.5) / 2**40
            left = level[rows, 2 * node].double()
            right = level[rows, (2 * node + 1).clamp(max=level.shape[1] - 1)]
            right = right.masked_fill(2 * node + 1 >= level.shape[1], 0)
            node = 2 * node + ((uniform * (left + right) >= left) & (right > 0))
        ids[piece] = node.masked_fill(masses[rows, 0].isnan(), NO_TARGET)
    return ids


def pool(logits: torch.Tensor, groups: Groups, pooled: torch.Tensor) -> None:
    """Updates each group's row of the contiguous `pooled` with its maximum. NaN propagates."""
    rows = torch.arange(len(logits), device=logits.device)
    group = (torch.searchsorted(groups.firsts, rows, right=True) - 1).clamp(min=0)
    outside = (rows < groups.firsts[group]) | (rows >= groups.stops[group])
    slots = groups.slots[group, None].expand_as(logits)
    pooled.scatter_reduce_(0, slots, logits.masked_fill(outside[:, None], -math.inf), "amax")


def fill_top(logits: torch.Tensor, top: Ragged, rows: NDArray[np.intp], into: Reduction) -> None:
    """Writes the top k of these rows. Large ks are handled apart, so as not to slow small ones."""
    if len(rows) == len(logits) > 0 and (top.counts == top.counts[0]).all():
        ids = _top_ids(logits, int(top.counts[0]))
        into.top_ids.copy_(ids.flatten())
        into.top_logits.copy_(logits.gather(1, ids).flatten())
        return
    starts = offsets_of(top.counts)
    size_classes = np.log2(top.counts[rows].clip(min=_SMALL_TOP_K)).astype(int)
    for own in (rows[size_classes == size] for size in np.unique(size_classes)):
        counts = top.counts[own]
        row, rank = np.nonzero(np.arange(counts.max()) < counts[:, None])
        index = {"own": own, "row": row, "rank": rank, "place": starts[own][row] + rank}
        at = upload(index, logits.device)
        chosen = logits if len(own) == len(logits) else logits[at["own"]]
        ids = _top_ids(chosen, int(counts.max()))[at["row"], at["rank"]]
        into.top_ids[at["place"]] = ids.int()
        into.top_logits[at["place"]] = chosen[at["row"], ids]


def _top_ids(logits: torch.Tensor, k: int) -> torch.Tensor:
    """Returns `[R, k]` ids, highest logit first. NaN is highest, and ties go to the lower id."""
    vocab_size = logits.shape[1]
    values, ids = logits.topk(k)
    # torch.topk picks any of the logits that tie for the last place; take the lowest ids.
    last = values[:, -1:]
    ties = (logits == last) | (logits.isnan() & last.isnan())
    every_id = torch.arange(vocab_size, dtype=torch.int32, device=logits.device)
    lowest = torch.where(ties, every_id, vocab_size).topk(k, largest=False).values
    tied = ties.gather(1, ids)
    ids = torch.where(tied, lowest.gather(1, (tied.cumsum(1) - 1).clamp(min=0)), ids)
    ids = ids.sort().values
    # Adding zero turns -0 into 0, and a sort on a GPU would place a negative NaN last.
    keys = logits.gather(1, ids) + 0
    keys = keys.masked_fill(keys.isnan(), math.nan)
    return ids.gather(1, keys.argsort(descending=True, stable=True))


def _softmax_statistics(
    logits: torch.Tensor, temperatures: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns logsumexp and entropy. A row of only -inf, or with NaN or +inf, gives (max, NaN)."""
    peak = logits.amax(1).to(temperatures.dtype)
    shifted = (logits - peak[:, None]).div_(temperatures[:, None])
    weights = shifted.exp()
    mass = weights.sum(1)
    # A masked token contributes 0 * -inf, which is NaN and must count as 0.
    moment = weights.mul_(shifted).nansum(1)
    logsumexp = torch.where(peak.isfinite(), peak / temperatures + mass.log(), peak)
    return logsumexp, mass.log() - moment / mass


def _tail_logprobs(
    logits: torch.Tensor, temperatures: torch.Tensor, top: Ragged, top_ids: torch.Tensor
) -> torch.Tensor:
    """Returns the log of the probability outside each row's top k, however small that is."""
    if not top.total:
        return torch.full_like(temperatures, math.nan)
    last_id = top_ids[(top.offsets[1:, None] - 1).clamp(min=0)].long()
    last = logits.gather(1, last_id)
    # Ties go to the lower id, so the top k has no tie of its last logit with a higher id.
    is_tail = torch.arange(logits.shape[1], device=logits.device) > last_id
    is_tail.logical_and_(logits == last).logical_or_(logits < last)

    def peak_and_log_mass(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        peak = values.amax(1).to(temperatures.dtype)
        origin = peak.masked_fill(peak.isneginf(), 0)[:, None]
        return peak, (values - origin).div_(temperatures[:, None]).exp_().sum(1).log()

    peak, log_mass = peak_and_log_mass(logits)
    tail_peak, log_tail = peak_and_log_mass(logits.where(is_tail, -math.inf))
    logprobs = ((tail_peak - peak) / temperatures + (log_tail - log_mass)).clamp(max=0)
    return logprobs.masked_fill(top.offsets.diff() == 0, math.nan)


def _pieces(layout: Ragged) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    """Yields bounded slices of a ragged array, with each value's row and its index in that row."""
    for first in range(0, layout.total, _VALUES_AT_ONCE):
        stop = min(first + _VALUES_AT_ONCE, layout.total)
        index = torch.arange(first, stop, device=layout.offsets.device)
        rows = torch.searchsorted(layout.offsets, index, right=True) - 1
        yield slice(first, stop), rows, index - layout.offsets[rows]


def _mix(x: torch.Tensor) -> torch.Tensor:
    """Applies SplitMix64's finaliser, in wrapping int64 arithmetic."""
    x = (x ^ _shift_right(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shift_right(x, 27)) * (0x94D049BB133111EB - 2**64)
    return x ^ _shift_right(x, 31)


def _shift_right(x: torch.Tensor, bits: int) -> torch.Tensor:
    return (x >> bits) & ((1 << (64 - bits)) - 1)
