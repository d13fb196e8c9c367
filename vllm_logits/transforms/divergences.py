"""Divergences between two distributions, in nats, and the distillation loss."""

import math

import torch

from vllm_logits.checks import refuse
from vllm_logits.logits import Logits
from vllm_logits.transforms import alignment
from vllm_logits.transforms.alignment import Distribution
from vllm_logits.transforms.known import Ids, KnownLogits, Source, has_only_gathered, shape_of
from vllm_logits.transforms.numerics import expectation

_REDUCTIONS = ("mean", "sum", "none")


def kl_divergence(p: Source, q: Source, temperature: float = 1.0) -> torch.Tensor:
    """Returns the exact KL(p || q) of each row."""
    _shared_vocabulary(p, q)
    for source in (p, q):
        KnownLogits.of(source).require(False, "kl_divergence (unlike kl_lower_bound)")
    return kl_lower_bound(p, q, temperature)


def kl_lower_bound(p: Source, q: Source, temperature: float = 1.0) -> torch.Tensor:
    """Returns each row's KL(p || q), with all the tokens that either side lacks merged into one.

    Merging tokens can only lower a divergence. With dense rows on both sides it is exact. Top-k
    logits that were rounded to 16 bits count as whichever possible values are closest together.
    """
    size = _shared_vocabulary(p, q)
    sides = [alignment.read(source, temperature, size) for source in (p, q)]
    if all(side.ids is None for side in sides):
        return _propagate_nan(_kl(sides[0].logprobs, sides[1].logprobs), *sides)
    ours, theirs = alignment.merge(*sides)
    log_p = _clamp(theirs.high, ours.low, ours.high)
    log_q = _clamp(log_p, theirs.low, theirs.high)
    # The clamped values need not add up to 1. Adding q - p makes each column's term non-negative,
    # so that moving p and q closer in any one column can only lower the sum.
    return _propagate_nan(_kl(log_p, log_q) + (log_q.exp() - log_p.exp()).sum(-1), *sides)


def distillation_loss(
    student_logits: torch.Tensor,
    teacher: Source,
    beta: float = 0.0,
    reduction: str = "mean",
    ids: Ids | None = None,
) -> torch.Tensor:
    """Returns the student's divergence from the teacher, at the teacher's temperature.

    From `dense` rows it is exact. From `sample` rows it is an unbiased estimate, as is its
    gradient, and so may come out below zero. From `top_k` or `gather` rows, all the other tokens
    count as one.

    Args:
        student_logits: `[R, V]`, the student's rows at the teacher's `positions`.
        teacher: A result, or a tensor of dense logits, which is taken at temperature 1.
        beta: As in TRL: 0 is KL(teacher || student), 1 is the reverse, and between them is the
            generalised Jensen-Shannon divergence.
        reduction: "mean" or "sum" over the rows, or "none" for a value for each.
        ids: To use the teacher's `gathered` logits, the ids that `gather` was given.
    """
    check_loss_options(beta, reduction)
    if shape_of(student_logits)[:-1] != shape_of(teacher)[:-1]:
        raise ValueError(
            f"The student's logits have shape {list(student_logits.shape)}, but the teacher has "
            f"{shape_of(teacher)}. Give the student's rows at the teacher's `positions`."
        )
    if not isinstance(teacher, Logits):
        rows = Logits(vocab_size=teacher.shape[-1], dense=teacher.reshape(-1, teacher.shape[-1]))
        flat = student_logits.reshape(-1, student_logits.shape[-1])
        losses = distillation_loss(flat, rows, beta, reduction, ids)
        return losses.view(teacher.shape[:-1]) if reduction == "none" else losses
    size = min(student_logits.shape[-1], teacher.vocab_size)
    student = alignment.read(student_logits, teacher.temperature, size)
    teacher = teacher.to(student_logits.device)
    if ids is not None:
        losses = _divergence(alignment.read_gathered(teacher, ids, size), student, beta)
    elif teacher.dense is None and teacher.sample_ids is not None and beta == 0:
        losses = _sampled_kl(teacher, student.logprobs)
    elif has_only_gathered(teacher):
        raise ValueError("The teacher's logits are gathered. Pass the ids of gather as ids.")
    elif teacher.dense is None and teacher.top_ids is None and teacher.sample_ids is not None:
        raise ValueError(
            "Draws estimate only KL(teacher || student), which is beta=0. For another beta, "
            "ask for top_k, gather, dense or hidden."
        )
    else:
        losses = _divergence(alignment.read(teacher, teacher.temperature, size), student, beta)
    return reduced(losses, reduction)


def check_loss_options(beta: float, reduction: str) -> None:
    if isinstance(beta, bool) or not isinstance(beta, int | float) or not 0 <= beta <= 1:
        refuse("beta", "a number from 0 to 1", beta)
    if reduction not in _REDUCTIONS:
        refuse("reduction", f"one of {', '.join(_REDUCTIONS)}", reduction)


def reduced(losses: torch.Tensor, reduction: str) -> torch.Tensor:
    return losses if reduction == "none" else getattr(losses, reduction)()


def _divergence(teacher: Distribution, student: Distribution, beta: float) -> torch.Tensor:
    log_p, log_q = teacher.logprobs, student.logprobs
    if teacher.ids is not None:
        log_p, log_q = (side.estimate for side in alignment.merge(teacher, student))
    if beta in (0, 1):
        return _propagate_nan(_kl(log_q, log_p) if beta else _kl(log_p, log_q), teacher, student)
    neither = log_p.isneginf() & log_q.isneginf()
    mixture = torch.logaddexp(
        log_p.masked_fill(neither, 0) + math.log(beta), log_q + math.log1p(-beta)
    )
    losses = beta * _kl(log_p, mixture) + (1 - beta) * _kl(log_q, mixture)
    return _propagate_nan(losses, teacher, student)


def _sampled_kl(teacher: Logits, logprobs: torch.Tensor) -> torch.Tensor:
    """Estimates KL(teacher || student) as the cross-entropy on the draws, minus the entropy."""
    draws, size = teacher.sample_ids.long(), logprobs.shape[-1]
    known = draws < size
    if size < teacher.vocab_size:
        alignment.check_padding((~known).float().mean(), teacher.vocab_size, size)
    drawn = logprobs.gather(1, draws * known).masked_fill(~known, 0)
    return -drawn.sum(1) / known.sum(1).clamp(min=1) - teacher.arrays()["entropy"]


def _shared_vocabulary(p: Source, q: Source) -> int:
    """Returns the smaller vocabulary size, as LM heads for one tokenizer differ in padding."""
    first, second = shape_of(p), shape_of(q)
    if first[:-1] != second[:-1]:
        raise ValueError(f"p has shape {first}, but q has {second}. Compare the same positions.")
    return min(first[-1], second[-1])


def _clamp(values: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    """Clamps like torch, but also passes the gradient to the bounds where they are equal."""
    return low.where(values <= low, high.where(values >= high, values))


def _propagate_nan(divergences: torch.Tensor, p: Distribution, q: Distribution) -> torch.Tensor:
    """Gives NaN for each row that holds NaN or +inf, even in a column that was not used."""
    broken = [~(side.logprobs < math.inf).all(-1) for side in (p, q)]
    return divergences.masked_fill(broken[0] | broken[1], math.nan)


def _kl(log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
    # A token that only q forbids makes the divergence infinite, even if its p underflows to 0.
    forbidden = log_q.isneginf() & ~log_p.isneginf()
    total = expectation(log_p, (log_p - log_q).masked_fill(forbidden, 0))
    return total.masked_fill(forbidden.any(-1), math.inf)
