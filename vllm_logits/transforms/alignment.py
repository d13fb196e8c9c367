"""Puts two distributions in the same columns: each token that both know, then all the rest."""

import math
from typing import NamedTuple

import torch

from vllm_logits.checks import refuse
from vllm_logits.logits import Logits
from vllm_logits.transforms.known import Ids, KnownLogits, Source, row_logsumexp
from vllm_logits.transforms.numerics import logsumexp, normalize, upcast

# Without `tail_logprobs`, the missing mass is 1 minus a sum, and below this it is mostly rounding.
_NOISE = 1e-6
_MAX_PADDING_MASS = 0.01
_MIN_TARGETS = 8  # Fewer targets prove nothing, since 1 float16 value in 8 is a bfloat16 value too.


class Distribution(NamedTuple):
    """The rows of one side of a divergence, for all tokens or for some."""

    logprobs: torch.Tensor  # The shape is `[..., V]` without `ids`, and `[R, K]` with them.
    ids: torch.Tensor | None  # These are the `[R, K]` tokens of the columns, with -1 for padding.
    is_complete: torch.Tensor  # This is true for each row whose omitted tokens have probability 0.
    error: torch.Tensor | None = None  # Rounding to 16 bits moved each logprob by at most this.
    tail: torch.Tensor | None = None  # This is the `[R]` log of the omitted tokens' probability.


class Bounded(NamedTuple):
    """`[..., K + 1]` log-probabilities, with bounds that allow for rounding errors."""

    estimate: torch.Tensor
    low: torch.Tensor
    high: torch.Tensor


def read(source: Source, temperature: float, vocab_size: int) -> Distribution:
    """Reads dense or top-k rows, and drops the ids from `vocab_size` on, which must be padding."""
    known = KnownLogits.of(source)
    logprobs = known.logprobs(temperature)
    if known.ids is None:
        if known.vocab_size > vocab_size:
            check_padding(logprobs[..., vocab_size:].exp().sum(-1), known.vocab_size, vocab_size)
            logprobs = KnownLogits.of(known.values[..., :vocab_size]).logprobs(temperature)
        return Distribution(logprobs, None, torch.ones_like(logprobs[..., 0], dtype=torch.bool))
    assert isinstance(source, Logits)
    rows = Distribution(logprobs, known.ids, known.complete_rows())
    if not rows.is_complete.all():
        rows = _from_logits(source, source.top_logits, known.ids, rows.is_complete)
    return _without_padding(rows._replace(tail=known.tail), source.vocab_size, vocab_size)


def read_gathered(source: Logits, ids: Ids, vocab_size: int) -> Distribution:
    values = source.gathered
    if values is None:
        raise ValueError(f"ids are those of a gathered teacher, but this one is {source!r}.")
    index = gathered_index(source, ids)
    is_complete = (index >= 0).sum(-1) == source.vocab_size
    rows = _from_logits(source, values.masked_fill(index < 0, -math.inf), index, is_complete)
    return _without_padding(rows, source.vocab_size, vocab_size)


def gathered_index(source: Logits, ids: Ids) -> torch.Tensor:
    """Returns `[R, N]`, the id of each gathered logit, with -1 for padding and for repeats."""
    values = source.gathered
    index = torch.as_tensor(ids, device=values.device)
    if index.is_floating_point() or index.shape not in (values.shape, values.shape[1:]):
        refuse("ids", f"the ids that gather was given, of shape {list(values.shape)}", ids)
    if len(outside := index[(index < -1) | (index >= source.vocab_size)]):
        refuse("ids", f"from 0 to {source.vocab_size - 1}, or -1 to pad", int(outside[0]))
    index = index.long().expand_as(values)
    # An id that is given twice counts once.
    ranked, order = index.sort(stable=True)
    repeats = torch.nn.functional.pad(ranked.diff() == 0, (1, 0))
    return index.masked_fill(repeats.scatter(-1, order, repeats), -1)


def check_padding(mass: torch.Tensor, own_size: int, vocab_size: int) -> None:
    """Refuses rows that give much probability, `mass`, to ids that the other side lacks."""
    if mass.numel() and (most := float(mass.detach().nan_to_num().max())) > _MAX_PADDING_MASS:
        raise ValueError(
            f"One side has {own_size:,} logits a row and the other {vocab_size:,}, and the extra "
            f"ids hold up to {most:.1%} of the probability, so they are not padding. Use models "
            "with the same vocabulary, or cut those logits off."
        )


def merge(p: Distribution, q: Distribution) -> tuple[Bounded, Bounded]:
    """Returns both sides in the same columns. At least one side must have `ids`."""
    first, second = (q, p) if p.ids is None else (p, q)
    assert first.ids is not None
    columns, found = _columns_of(first.ids, second)
    # A token that a complete row omits is known too, since its probability is 0.
    shared = (first.ids >= 0) & (found | second.is_complete[..., None])
    own = torch.arange(shared.shape[-1], device=shared.device).expand_as(shared)
    pair = _merge_side(first, own, shared), _merge_side(second, columns, shared & found)
    return (pair[1], pair[0]) if p.ids is None else pair


def _from_logits(
    source: Logits, values: torch.Tensor, ids: torch.Tensor, is_complete: torch.Tensor
) -> Distribution:
    """Normalizes the `[R, K]` logits of `ids`, which may have been rounded after the logsumexp."""
    logits, error = upcast(values), None
    if values.itemsize < 4 and _was_rounded(source, values.dtype):
        # Rounding moves a value by at most half a unit in its last place.
        error = logits.frexp().exponent.float().exp2() * torch.finfo(values.dtype).eps / 4
        if source.target_logits is not None:  # A target's logit is also kept unrounded.
            is_target = ids == source.target_ids[:, None]
            logits = source.target_logits[:, None].where(is_target, logits)
            error = error.masked_fill(is_target, 0)
        error = error.masked_fill(is_complete[:, None], 0) / source.temperature
    scaled = logits / source.temperature
    total = scaled.logsumexp(-1).where(is_complete, row_logsumexp(source, source.temperature))
    logprobs = (scaled - total[:, None]).masked_fill(total.isneginf()[:, None], -math.inf)
    return Distribution(logprobs, ids, is_complete, error)


def _was_rounded(source: Logits, dtype: torch.dtype) -> bool:
    """Returns False if the float32 target logits show that the model computed in `dtype`."""
    if source.target_logits is None:
        return True
    targets = source.target_logits[source.target_logits.isfinite()]
    return len(targets) < _MIN_TARGETS or not torch.equal(targets.to(dtype).to(targets), targets)


def _without_padding(rows: Distribution, own_size: int, vocab_size: int) -> Distribution:
    if own_size == vocab_size or rows.ids is None:
        return rows
    outside = rows.ids >= vocab_size
    check_padding((rows.logprobs.exp() * outside).sum(-1), own_size, vocab_size)
    return rows._replace(
        logprobs=rows.logprobs.masked_fill(outside, -math.inf),
        ids=rows.ids.masked_fill(outside, -1),
    )


def _columns_of(ids: torch.Tensor, side: Distribution) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the column in which `side` has each of the `[R, K]` ids, and whether it has it."""
    if side.ids is None:
        return ids.clamp(min=0), ids >= 0
    ranked, order = side.ids.sort()
    at = torch.searchsorted(ranked, ids.contiguous()).clamp(max=ranked.shape[-1] - 1)
    return order.gather(-1, at), ranked.gather(-1, at) == ids


def _merge_side(side: Distribution, columns: torch.Tensor, taken: torch.Tensor) -> Bounded:
    """Keeps the `columns` at which `taken` is true, and adds one for all remaining tokens."""
    counts = torch.zeros_like(side.logprobs, dtype=torch.int8)
    counts.scatter_add_(-1, columns, taken.to(torch.int8))

    def merged(logprobs: torch.Tensor) -> torch.Tensor:
        # The remainder is summed directly, as subtracting from 1 would lose a small one.
        others = logprobs.masked_fill(counts > 0, -math.inf)
        if side.tail is not None:
            others = torch.cat([others, side.tail[..., None]], -1)
        kept = logprobs.gather(-1, columns).masked_fill(~taken, -math.inf)
        return torch.cat([kept, logsumexp(others)[..., None]], -1)

    known = merged(side.logprobs)
    if side.ids is None or (side.tail is not None and side.error is None):
        estimate = known if side.ids is None else normalize(known)
        return Bounded(estimate, estimate, estimate)
    if side.tail is not None and side.error is not None:
        highest = merged((side.logprobs + side.error).clamp(max=0))
        return Bounded(normalize(known), merged(side.logprobs - side.error), highest)
    return _with_estimated_rest(side, columns, known)


def _with_estimated_rest(side: Distribution, columns: torch.Tensor, known: torch.Tensor) -> Bounded:
    """Replaces the last of the `known` columns with 1 minus the others, in incomplete rows."""
    chosen, summed = known[..., :-1], known[..., -1]

    def with_rest(logprobs: torch.Tensor, missing: torch.Tensor) -> torch.Tensor:
        rest = summed.where(side.is_complete, missing.clamp(min=0).log())
        return torch.cat([logprobs, rest[..., None]], -1)

    def missing(logprobs: torch.Tensor) -> torch.Tensor:
        return 1 - logprobs.detach().exp().sum(-1)

    error = 0 if side.error is None else side.error.gather(-1, columns)
    low, high = chosen - error, (chosen + error).clamp(max=0)
    excess = logsumexp(chosen).clamp(min=0)[..., None]
    return Bounded(
        with_rest(chosen - excess, missing(chosen).clamp(min=_NOISE)),
        with_rest(low, missing(high) - _NOISE),
        with_rest(high, missing(low).clamp(min=0) + _NOISE),
    )
