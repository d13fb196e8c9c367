"""Measures how well logits predict their targets. Rows whose target is -100 are left out."""

from typing import NamedTuple

import torch

from vllm_logits.checks import MAX_TEMPERATURE, check_count, check_temperature, refuse
from vllm_logits.logits import NO_TARGET, Logits
from vllm_logits.transforms.alignment import gathered_index
from vllm_logits.transforms.known import (
    Ids,
    KnownLogits,
    Source,
    has_only_gathered,
    row_logsumexp,
    shape_of,
)
from vllm_logits.transforms.numerics import expectation, normalize, solve_temperature

_BLOCK_LOGITS = 1 << 21  # A fit takes this many logits at a time, to bound its temporary memory.


class Reliability(NamedTuple):
    """`[bins]` statistics of rows, binned by their top probability. An empty bin's are NaN."""

    confidence: torch.Tensor
    accuracy: torch.Tensor
    count: torch.Tensor  # type: ignore[assignment]


class Fit(NamedTuple):
    temperature: float
    error_before: float
    error_after: float
    perplexity_before: float
    perplexity_after: float


def perplexity(logits: Source, target_ids: Ids | None = None, temperature: float = 1.0) -> float:
    """Returns the targets' perplexity. For a result's own targets, its statistics are enough."""
    if isinstance(logits, Logits) and logits.dense is None and target_ids is None:
        logsumexp = row_logsumexp(logits, temperature)
        targets, arrays = _targets(logits, None), logits.arrays()
        logprobs = arrays["target_logits"].double() / temperature - logsumexp
    else:
        known, targets = KnownLogits.of(logits), _targets(logits, target_ids)
        logprobs = _at_targets(known, known.logprobs(temperature), targets)
    return float((-logprobs[targets != NO_TARGET].mean()).exp())


def reliability(
    logits: Source,
    target_ids: Ids | None = None,
    temperature: float = 1.0,
    bins: int = 15,
    ids: Ids | None = None,
) -> Reliability:
    """Returns a reliability diagram: the top token's probability and accuracy, in bins."""
    logits, target_ids = _among_gathered(logits, target_ids, ids)
    known, targets = KnownLogits.of(logits), _targets(logits, target_ids)
    confidence, best = known.logprobs(temperature).max(-1)
    best = best if known.ids is None else known.ids.gather(-1, best[:, None])[:, 0]
    confidence, right = (x[targets != NO_TARGET] for x in (confidence.exp(), best == targets))
    which = (confidence * check_count("bins", bins)).long().clamp(0, bins - 1)
    count = which.bincount(minlength=bins)

    def mean(values: torch.Tensor) -> torch.Tensor:
        return confidence.new_zeros(bins).index_add(0, which, values.to(confidence)) / count

    return Reliability(mean(confidence), mean(right), count)


def calibration_error(
    logits: Source,
    target_ids: Ids | None = None,
    temperature: float = 1.0,
    bins: int = 15,
    ids: Ids | None = None,
) -> float:
    """Returns the expected calibration error: the bins' mean gap of confidence and accuracy."""
    confidence, accuracy, count = reliability(logits, target_ids, temperature, bins, ids)
    return float(((confidence - accuracy).abs() * count)[count > 0].sum() / count.sum())


@torch.no_grad()
def fit_temperature(
    logits: Source, target_ids: Ids | None = None, bins: int = 15, ids: Ids | None = None
) -> Fit:
    """Finds the one temperature under which the targets are most likely.

    For gathered logits, pass the ids of `gather` as `ids`. The softmax is then over those alone.
    """
    logits, target_ids = _among_gathered(logits, target_ids, ids)
    known, targets = KnownLogits.of(logits), _targets(logits, target_ids)
    known.require(False, "fit_temperature")
    has_target = targets != NO_TARGET
    rows, own = known.values[has_target], _at_targets(known, known.values, targets)[has_target]
    if impossible := int((~own.isfinite()).sum()):
        raise ValueError(
            f"{impossible} targets have no finite logit, and no temperature makes them likely. "
            f"Set those target_ids to {NO_TARGET}."
        )
    blocks = (rows - own[:, None]).split(max(1, _BLOCK_LOGITS // rows.shape[1]))

    def is_too_low(temperature: torch.Tensor) -> torch.Tensor:
        # At the optimum, the expected logit equals the target's logit on average over the rows.
        gaps = [expectation(normalize(block / temperature), block) for block in blocks]
        return torch.cat(gaps).sum() > 0

    if not any((block > 0).any() for block in blocks):
        raise ValueError(
            "Every target has its row's highest logit, so the data are separable: a lower "
            "temperature always fits better, and none is the best. Fit on more or harder examples."
        )
    if is_too_low(own.new_tensor(MAX_TEMPERATURE)):
        raise ValueError(
            "The logits predict the targets no better than chance: a higher temperature always "
            "fits better, and none is the best. Check that each target belongs to its row."
        )
    best = float(solve_temperature(is_too_low, own[0]))
    return Fit(
        check_temperature("temperature", best),
        *(calibration_error(logits, targets, t, bins) for t in (1.0, best)),
        *(perplexity(logits, targets, t) for t in (1.0, best)),
    )


def _among_gathered(
    logits: Source, target_ids: Ids | None, ids: Ids | None
) -> tuple[Source, Ids | None]:
    """Returns the gathered logits and the targets' columns, or without `ids` its arguments."""
    if ids is None:
        if has_only_gathered(logits):
            raise ValueError("These logits are gathered. Pass the ids of gather as ids.")
        return logits, target_ids
    if not isinstance(logits, Logits) or logits.gathered is None:
        refuse("ids", "left out, unless the logits are a result of gather", ids)
    index, targets = gathered_index(logits, ids), _targets(logits, target_ids)
    matches = index == targets[:, None]
    if len(missing := targets[~matches.any(-1) & (targets != NO_TARGET)]):
        refuse("target_ids", f"among the gathered ids, or {NO_TARGET}", int(missing[0]))
    columns = matches.int().argmax(-1).masked_fill(targets == NO_TARGET, NO_TARGET)
    return logits.gathered.masked_fill(index < 0, -torch.inf), columns


def _targets(logits: Source, given: Ids | None) -> torch.Tensor:
    """Validates and returns the given targets, or else the result's own."""
    *shape, vocab_size = shape_of(logits)
    like = next(iter(logits.arrays().values())) if isinstance(logits, Logits) else logits
    if given is None and isinstance(logits, Logits):
        given = logits.target_ids
    if given is None:
        raise ValueError("These logits do not know their targets. Pass target_ids.")
    targets = torch.as_tensor(given, device=like.device)
    if list(targets.shape) != shape or targets.is_floating_point():
        refuse("target_ids", f"integers of shape {shape}", given)
    real = targets[targets != NO_TARGET]
    if not len(real):
        raise ValueError("No row has a target. A prompt needs two tokens or more.")
    if len(outside := real[(real < 0) | (real >= vocab_size)]):
        refuse("target_ids", f"from 0 to {vocab_size - 1}, or {NO_TARGET}", int(outside[0]))
    return targets.long()


def _at_targets(known: KnownLogits, values: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    if known.ids is None:
        return values.gather(-1, targets.clamp(min=0)[..., None])[..., 0]
    matches = known.ids == targets[:, None]
    known.require(matches.any(-1) | (targets == NO_TARGET), "A target")
    return values.masked_fill(~matches, -torch.inf).amax(-1)
