"""How far one distribution is from another, in nats."""

import math

import torch

from vllm_logits.logits import Logits
from vllm_logits.transforms._known import Known, Source, expectation

# Below this, a missing mass found from float32 statistics is mostly rounding.
_NOISE = 1e-6


def kl_divergence(p: Source, q: Source, temperature: float = 1.0) -> torch.Tensor:
    """KL(p || q) for each row, exactly."""
    ours, theirs = _pair(p, q)
    for known in (ours, theirs):
        known.require(False, "kl_divergence (unlike kl_lower_bound)")
    log_p = ours.logprobs(temperature)
    return _kl(log_p, _on_tokens_of(ours, theirs, theirs.logprobs(temperature)))


def kl_lower_bound(p: Source, q: Source, temperature: float = 1.0) -> torch.Tensor:
    """KL(p || q) for each row, with all the tokens that either side lacks counted as one.

    Merging tokens can only lower a divergence. With dense rows on both sides it is exact.
    """
    ours, theirs = _pair(p, q)
    log_p, all_log_q = ours.logprobs(temperature), theirs.logprobs(temperature)
    log_q = _on_tokens_of(ours, theirs, all_log_q)
    shared = _on_tokens_of(ours, theirs, torch.zeros_like(all_log_q)) == 0
    shared |= theirs.complete_rows()[..., None]
    rest_p, rest_q = (
        (1 - (logprobs.exp() * shared).sum(-1)).clamp(min=_NOISE) for logprobs in (log_p, log_q)
    )
    rest = rest_p * (rest_p / rest_q).log()
    all_known = ours.complete_rows() & (shared | log_p.isneginf()).all(-1)
    return _kl(log_p.masked_fill(~shared, -math.inf), log_q) + rest.masked_fill(all_known, 0)


def distillation_loss(student_logits: torch.Tensor, teacher: Logits) -> torch.Tensor:
    """KL(teacher || student) at the teacher's temperature, averaged over the rows.

    From `dense` rows it is exact. From `sample` rows it is an unbiased estimate, as is its
    gradient, and so may come out below zero. From `top_k` rows it is `kl_lower_bound`.
    """
    if student_logits.shape != (shape := (len(teacher), teacher.vocab_size)):
        raise ValueError(
            f"The student's logits have shape {list(student_logits.shape)}, but the teacher has "
            f"{list(shape)}. Give the student's rows at the teacher's `positions`, over the "
            "same vocabulary."
        )
    teacher = teacher.to(student_logits.device)
    if teacher.dense is not None or teacher.sample_ids is None:
        return kl_lower_bound(teacher, student_logits, teacher.temperature).mean()
    logprobs = Known.of(student_logits).logprobs(teacher.temperature)
    cross_entropy = -logprobs.gather(1, teacher.sample_ids.long()).mean(1)
    return (cross_entropy - teacher.arrays()["entropy"]).mean()


def _pair(p: Source, q: Source) -> tuple[Known, Known]:
    pair = Known.of(p), Known.of(q)
    first, second = ([*known.values.shape[:-1], known.vocab_size] for known in pair)
    if first != second:
        raise ValueError(
            f"p has shape {first}, but q has {second}. Compare the same positions, from models "
            "with the same vocabulary."
        )
    return pair


def _on_tokens_of(ours: Known, theirs: Known, values: torch.Tensor) -> torch.Tensor:
    """Their `values`, in the columns of our tokens; -inf where they lack one."""
    if theirs.ids is None:
        return values if ours.ids is None else values.gather(-1, ours.ids)
    if ours.ids is None:
        return torch.full_like(ours.values, -math.inf).scatter(
            -1, theirs.ids, values.to(ours.values)
        )
    ids, order = theirs.ids.sort()
    at = torch.searchsorted(ids, ours.ids.contiguous()).clamp(max=ids.shape[-1] - 1)
    return values.gather(-1, order.gather(-1, at)).masked_fill(
        ids.gather(-1, at) != ours.ids, -math.inf
    )


def _kl(log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
    # A token that q forbids makes it infinite, even if p's probability for it underflows.
    forbidden = log_q.isneginf() & ~log_p.isneginf()
    total = expectation(log_p, (log_p - log_q).masked_fill(forbidden, 0))
    return total.masked_fill(forbidden.any(-1), math.inf)
