"""Probabilities, and ways to narrow or soften them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from vllm_logits.checks import check_count, refuse
from vllm_logits.transforms._known import (
    Ids,
    Known,
    Source,
    expectation,
    has_only_gathered,
    id_mask,
    normalised,
    solve_temperature,
)


class Tempered(NamedTuple):
    logprobs: torch.Tensor
    temperatures: torch.Tensor


def log_softmax(logits: Source, temperature: float = 1.0) -> torch.Tensor:
    """Log-probabilities under softmax(logits / temperature), over the whole vocabulary.

    For a result with only `gathered` logits, it is over those, as among a question's choices.
    """
    return Known.of(logits.gathered if has_only_gathered(logits) else logits).logprobs(temperature)


def softmax(logits: Source, temperature: float = 1.0) -> torch.Tensor:
    """Probabilities. Those of a top-k result add up to 1 less its `missing_mass`."""
    return log_softmax(logits, temperature).exp()


def missing_mass(logits: Source, temperature: float = 1.0) -> torch.Tensor:
    """For each row, the probability of the tokens that a top-k result leaves out."""
    known = Known.of(logits)
    missing = -known.logprobs(temperature).logsumexp(-1).expm1()
    return missing.clamp(min=0).masked_fill(known.complete_rows(), 0)


def top_k(logits: Source, k: int, temperature: float = 1.0) -> torch.Tensor:
    """Renormalised log-probabilities of the k most likely tokens, lower ids first among equals."""
    known = Known.of(logits)
    known.require(check_count("k", k) <= known.values.shape[-1], f"top_k({k})")
    order = known.values.argsort(dim=-1, descending=True, stable=True)
    return _renormalised(known.values, order[..., k:], temperature)


def top_p(logits: Source, p: float, temperature: float = 1.0) -> torch.Tensor:
    """Renormalised log-probabilities of the fewest most likely tokens that hold at least p."""
    if not 0 < p <= 1:
        refuse("p", "above 0, and at most 1", p)
    known = Known.of(logits)
    logprobs = known.logprobs(temperature)
    ranked, order = logprobs.sort(dim=-1, descending=True, stable=True)
    mass = ranked.exp().cumsum(-1)
    known.require((mass[..., -1] >= p) & (p < 1), f"top_p({p})")
    past = torch.nn.functional.pad(mass[..., :-1] >= p, (1, 0)) & (p < 1)
    return normalised(logprobs.masked_fill(past.scatter(-1, order, past), -math.inf))


def min_p(logits: Source, p: float, temperature: float = 1.0) -> torch.Tensor:
    """Renormalised log-probabilities of the tokens at least p times as likely as the best."""
    if not 0 <= p <= 1:
        refuse("p", "from 0 to 1", p)
    known = Known.of(logits)
    scaled = Known.of(known.values).logprobs(temperature)  # ratios need no normaliser
    below = scaled < scaled.amax(-1, keepdim=True) + (math.log(p) if p else -math.inf)
    known.require(below[..., -1], f"min_p({p})")
    return normalised(scaled.masked_fill(below, -math.inf))


def mask(
    logits: Source,
    *,
    keep: Ids | None = None,
    drop: Ids | None = None,
    rule: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
) -> torch.Tensor:
    """The logits, with -inf for each token that is not allowed. `softmax` renormalises them.

    Args:
        keep: Allow only these ids.
        drop: Allow none of these ids.
        rule: Takes the token ids and their logits, and returns true where a token is allowed.
    """
    known = Known.of(logits)
    values, device = known.values, known.values.device
    allowed = torch.ones(known.vocab_size, dtype=torch.bool, device=device)
    if keep is not None:
        allowed &= id_mask(keep, known.vocab_size, device, "keep")
    if drop is not None:
        allowed &= ~id_mask(drop, known.vocab_size, device, "drop")
    ids = torch.arange(known.vocab_size, device=device) if known.ids is None else known.ids
    present = allowed[ids]
    known.require(present.sum(-1) == allowed.sum(), "This mask")
    return values.masked_fill(
        ~(present if rule is None else present & rule(ids, values)), -math.inf
    )


def temper_to_entropy(logits: Source, entropy: float | torch.Tensor) -> Tempered:
    """Each row's log-probabilities at the temperature that gives it this entropy, in nats.

    A row that cannot reach it, having too few finite logits or too many tied for first, gets as
    near as a temperature from 1e-6 to 1e6 takes it.
    """
    known = Known.of(logits)
    known.require(False, "temper_to_entropy")
    target = torch.as_tensor(entropy).to(known.values)
    if not (target >= 0).all():
        refuse("entropy", "0 or more", entropy)
    centred = normalised(known.values)

    def is_too_cold(temperatures: torch.Tensor) -> torch.Tensor:
        logprobs = normalised(centred / temperatures[..., None])
        return -expectation(logprobs, logprobs) < target

    with torch.no_grad():
        temperatures = solve_temperature(is_too_cold, centred[..., 0])
    return Tempered(normalised(centred / temperatures[..., None]), temperatures)


def _renormalised(values: torch.Tensor, dropped: torch.Tensor, temperature: float) -> torch.Tensor:
    return log_softmax(values.scatter(-1, dropped, -math.inf), temperature)
