"""The definition of the reduction, in plain torch, for any device. It never synchronises."""

import math

import torch

from vllm_logits.logits import NO_TARGET, Logits


def reduce(
    logits: torch.Tensor,
    target_ids: torch.Tensor,
    top_k: int,
    temperature: float,
    precision: torch.dtype = torch.float32,
) -> Logits:
    """See `kernels.reduce`. Sums are taken, and returned, in `precision`."""
    ids = top_ids(logits, top_k) if top_k else None
    target = logits.gather(1, target_ids.clamp(min=0)[:, None])
    target = target.masked_fill(target_ids[:, None] == NO_TARGET, math.nan)
    logsumexp, entropy = _softmax_statistics(logits, temperature, precision)
    return Logits(
        vocab_size=logits.shape[1],
        temperature=temperature,
        top_ids=None if ids is None else ids.int(),
        top_logits=None if ids is None else logits.gather(1, ids),
        target_ids=target_ids,
        target_logits=target[:, 0].float(),
        target_ranks=(logits >= target).sum(1, dtype=torch.int32),
        logsumexp=logsumexp,
        entropy=entropy,
    )


def _softmax_statistics(
    logits: torch.Tensor, temperature: float, precision: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """A row with NaN, +inf or only -inf has no softmax: it gives its maximum, and NaN."""
    peak = logits.amax(1).to(precision)
    shifted = (logits - peak[:, None]).div_(temperature)
    weights = shifted.exp()
    mass = weights.sum(1)
    # A masked token contributes 0 * -inf, which here means nothing.
    moment = weights.mul_(shifted).nansum(1)
    logsumexp = torch.where(peak.isfinite(), peak / temperature + mass.log(), peak)
    return logsumexp, mass.log() - moment / mass


def top_ids(logits: torch.Tensor, k: int) -> torch.Tensor:
    """Highest first, with NaN above all, and the lower id first among equals."""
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
