"""Arithmetic on logits and log-probabilities that stays right where some of them are -inf."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def upcast(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def normalize(logits: Tensor) -> Tensor:
    """Returns the log-softmax. A row that is all -inf stays so, where torch would give NaN."""
    return logits.log_softmax(-1).masked_fill(logits.isneginf(), -math.inf)


def logsumexp(values: Tensor) -> Tensor:
    """Returns the logsumexp of each row, with a gradient that is not NaN for a row of -inf."""
    is_empty = values.isneginf().all(-1)
    return values.masked_fill(is_empty[..., None], 0).logsumexp(-1).masked_fill(is_empty, -math.inf)


def expectation(logprobs: Tensor, values: Tensor) -> Tensor:
    """Returns each row's mean of `values`. A token of probability 0 adds 0, even if infinite."""
    return (logprobs.exp() * values.masked_fill(logprobs.isneginf(), 0)).sum(-1)


def solve_temperature(is_too_low: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    """Finds a temperature from 1e-6 to 1e6 for each entry of `like`, by bisection in log space."""
    log_temperature, step = torch.zeros_like(like), math.log(1e6)
    for _ in range(26 if like.dtype == torch.float32 else 48):
        step /= 2
        log_temperature += torch.where(is_too_low(log_temperature.exp()), step, -step)
    return log_temperature.exp()
