"""Probabilities from logits, and ways to truncate, mask or temper them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from vllm_logits.checks import check_count, refuse
from vllm_logits.transforms.known import Ids, KnownLogits, Source, has_only_gathered
from vllm_logits.transforms.numerics import expectation, normalize, solve_temperature


class Tempered(NamedTuple):
    logprobs: torch.Tensor
    temperatures: torch.Tensor


def log_softmax(logits: Source, temperature: float = 1.0) -> torch.Tensor:
    """Returns log-probabilities under softmax(logits / temperature), over the whole vocabulary.

    For a result with only `gathered` logits, the softmax is over those alone.
    """
    source = logits.gathered if has_only_gathered(logits) else logits
    return KnownLogits.of(source).logprobs(temperature)


def softmax(logits: Source, temperature: float = 1.0) -> torch.Tensor:
    """Returns probabilities. Those of a top-k result add up to 1 minus its `missing_mass`."""
    return log_softmax(logits, temperature).exp()


def missing_mass(logits: Source, temperature: float = 1.0) -> torch.Tensor:
    """Returns each row's probability of the tokens that a top-k result leaves out."""
    known = KnownLogits.of(logits)
    logprobs = known.logprobs(temperature)  # This refuses a temperature that is not the tail's.
    missing = -logprobs.logsumexp(-1).expm1() if known.tail is None else known.tail.exp()
    return missing.clamp(min=0).masked_fill(known.complete_rows(), 0)


def top_k(logits: Source, k: int, temperature: float = 1.0) -> torch.Tensor:
    """Returns renormalized log-probabilities of the k likeliest tokens. Lower ids win ties."""
    known = KnownLogits.of(logits)
    known.require(check_count("k", k) <= known.values.shape[-1], f"top_k({k})")
    order = known.values.argsort(dim=-1, descending=True, stable=True)
    return log_softmax(known.values.scatter(-1, order[..., k:], -math.inf), temperature)


def top_p(logits: Source, p: float, temperature: float = 1.0) -> torch.Tensor:
    """Returns renormalized log-probabilities of the fewest tokens that hold probability p."""
    if not 0 < p <= 1:
        refuse("p", "above 0, and at most 1", p)
    known = KnownLogits.of(logits)
    logprobs = known.logprobs(temperature)
    ranked, order = logprobs.sort(dim=-1, descending=True, stable=True)
    mass = ranked.exp().cumsum(-1)
    known.require((mass[..., -1] >= p) & (p < 1), f"top_p({p})")
    past = torch.nn.functional.pad(mass[..., :-1] >= p, (1, 0)) & (p < 1)
    return normalize(logprobs.masked_fill(past.scatter(-1, order, past), -math.inf))


def min_p(logits: Source, p: float, temperature: float = 1.0) -> torch.Tensor:
    """Returns renormalized log-probabilities of tokens at least p times as likely as the best."""
    if not 0 <= p <= 1:
        refuse("p", "from 0 to 1", p)
    known = KnownLogits.of(logits)
    scaled = log_softmax(known.values, temperature)  # Ratios do not need the row's logsumexp.
    below = scaled < scaled.amax(-1, keepdim=True) + (math.log(p) if p else -math.inf)
    known.require(below[..., -1], f"min_p({p})")
    return normalize(scaled.masked_fill(below, -math.inf))


def mask(
    logits: Source,
    *,
    keep: Ids | None = None,
    drop: Ids | None = None,
    rule: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
) -> torch.Tensor:
    """Returns the logits with -inf for each token that is not allowed.

    Args:
        keep: Allow only these ids.
        drop: Allow none of these ids.
        rule: Takes the token ids and their logits, and returns true where a token is allowed.
    """
    known = KnownLogits.of(logits)
    values, device = known.values, known.values.device
    allowed = torch.ones(known.vocab_size, dtype=torch.bool, device=device)
    if keep is not None:
        allowed &= known.id_mask(keep, "keep")
    if drop is not None:
        allowed &= ~known.id_mask(drop, "drop")
    ids = torch.arange(known.vocab_size, device=device) if known.ids is None else known.ids
    present = allowed[ids]
    known.require(present.sum(-1) == allowed.sum(), "This mask")
    kept = present if rule is None else present & rule(ids, values)
    return values.masked_fill(~kept, -math.inf)


def temper_to_entropy(logits: Source, entropy: float | torch.Tensor) -> Tempered:
    """Finds the temperature that gives each row this entropy in nats, and the log-probabilities.

    A row with too few finite logits, or too many tied for first, cannot reach the entropy. It gets
    the temperature from 1e-6 to 1e6 that comes nearest.
    """
    known = KnownLogits.of(logits)
    known.require(False, "temper_to_entropy")
    target = torch.as_tensor(entropy).to(known.values)
    if not (target >= 0).all():
        refuse("entropy", "0 or more", entropy)
    centred = normalize(known.values)

    def is_too_low(temperatures: torch.Tensor) -> torch.Tensor:
        logprobs = normalize(centred / temperatures[..., None])
        return -expectation(logprobs, logprobs) < target

    with torch.no_grad():
        temperatures = solve_temperature(is_too_low, centred[..., 0])
    return Tempered(normalize(centred / temperatures[..., None]), temperatures)
