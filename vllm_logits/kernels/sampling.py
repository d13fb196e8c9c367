"""Draws with replacement from each row's softmax, on any device, without waiting for it.

A draw walks down a binary tree of the tokens' masses, with a fresh random number at each level.
Logits differ in their last bits from one batch to another. Inverting one cumulative sum would
let that shift every draw in the tail; here it changes only a draw that is at a branch's edge.
"""

import torch

from vllm_logits.logits import NO_TARGET

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


def draw(
    logits: torch.Tensor,
    count: int,
    temperature: float,
    seeds: torch.Tensor,
    positions: torch.Tensor,
) -> torch.Tensor:
    """`[R, count]` int32 ids; -100 in a row that has no softmax. Draw j ignores `count`."""
    peak = logits.amax(1, keepdim=True).float()
    mass, levels = (logits - peak).div_(temperature).exp_(), []
    while mass.shape[1] > 1:
        levels.append(mass)
        lefts, rights = mass[:, 0::2], mass[:, 1::2]
        mass = lefts.clone()
        mass[:, : rights.shape[1]] += rights

    draws = torch.arange(count, device=logits.device)
    state = _mix(_mix(_mix(seeds + _GOLDEN) + positions)[:, None] + draws)
    node = torch.zeros_like(state)
    for level in reversed(levels):
        state += _GOLDEN
        uniform = (_shift_right(_mix(state), 24).double() + 0.5) / 2**40
        left = level.gather(1, 2 * node).double()
        right = level.gather(1, (2 * node + 1).clamp(max=level.shape[1] - 1))
        right = right.masked_fill(2 * node + 1 >= level.shape[1], 0)
        node = 2 * node + ((uniform * (left + right) >= left) & (right > 0))
    return node.int().masked_fill(~peak.isfinite(), NO_TARGET)


def _mix(x: torch.Tensor) -> torch.Tensor:
    """SplitMix64's finaliser, in wrapping int64."""
    x = (x ^ _shift_right(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shift_right(x, 27)) * (0x94D049BB133111EB - 2**64)
    return x ^ _shift_right(x, 31)


def _shift_right(x: torch.Tensor, bits: int) -> torch.Tensor:
    return (x >> bits) & ((1 << (64 - bits)) - 1)
