"""Two distributions over the same columns: the tokens that both know, and one for all the rest."""

import math
from typing import NamedTuple

import torch

from vllm_logits.checks import refuse
from vllm_logits.logits import Logits
from vllm_logits.transforms._known import Ids, Known, Source, normaliser, widened

_NOISE = 1e-6  # below this, a missing mass found from float32 statistics is mostly rounding
_MOST_PADDING_MASS = 0.01
_TELLING_TARGETS = 8  # one float16 value in 8 is also a bfloat16 one


class Partial(NamedTuple):
    """One side's rows.

    Attributes:
        logprobs: `[..., V]`, or `[R, K]` for `ids`, in which -1 pads.
        is_whole: `[...]`, true where the tokens left out have no probability.
        error: Like `logprobs`: how far rounding to 16 bits may have moved each.
    """

    logprobs: torch.Tensor
    ids: torch.Tensor | None
    is_whole: torch.Tensor
    error: torch.Tensor | None = None


class Merged(NamedTuple):
    """`[..., K + 1]` log-probabilities, and the least and the most that each could really be."""

    best: torch.Tensor
    least: torch.Tensor
    most: torch.Tensor


def read(source: Source, temperature: float, vocab_size: int) -> Partial:
    """Dense or top-k rows, without the ids from `vocab_size` on."""
    known = Known.of(source)
    logprobs = known.logprobs(temperature)
    if known.ids is None:
        if known.vocab_size > vocab_size:
            check_padding(logprobs[..., vocab_size:].exp().sum(-1), known.vocab_size, vocab_size)
            logprobs = Known.of(known.values[..., :vocab_size]).logprobs(temperature)
        return Partial(logprobs, None, torch.ones_like(logprobs[..., 0], dtype=torch.bool))
    assert isinstance(source, Logits)
    is_whole = known.complete_rows()
    if is_whole.all():
        return _within(Partial(logprobs, known.ids, is_whole), source.vocab_size, vocab_size)
    rows = _of_chosen(source, source.top_logits, known.ids, is_whole)
    return _within(rows, source.vocab_size, vocab_size)


def read_gathered(source: Logits, ids: Ids, vocab_size: int) -> Partial:
    values = source.gathered
    if values is None:
        raise ValueError(f"ids are those of a gathered teacher, but this one is {source!r}.")
    index = gathered_index(source, ids)
    is_whole = (index >= 0).sum(-1) == source.vocab_size
    rows = _of_chosen(source, values.masked_fill(index < 0, -math.inf), index, is_whole)
    return _within(rows, source.vocab_size, vocab_size)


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
    """`mass` is the probability of the ids that the other side lacks."""
    if mass.numel() and (most := float(mass.detach().nan_to_num().max())) > _MOST_PADDING_MASS:
        raise ValueError(
            f"One side has {own_size:,} logits a row and the other {vocab_size:,}, and the extra "
            f"ids hold up to {most:.1%} of the probability, so they are not padding. Use models "
            "with the same vocabulary, or cut those logits off."
        )


def merge(p: Partial, q: Partial) -> tuple[Merged, Merged]:
    """At least one side must have `ids`."""
    first, second = (q, p) if p.ids is None else (p, q)
    assert first.ids is not None
    columns, found = _columns_of(first.ids, second)
    # What a whole row leaves out is known too: it has no probability.
    shared = (first.ids >= 0) & (found | second.is_whole[..., None])
    own = torch.arange(shared.shape[-1], device=shared.device).expand_as(shared)
    pair = _merged(first, own, shared), _merged(second, columns, shared & found)
    return (pair[1], pair[0]) if p.ids is None else pair


def _of_chosen(
    source: Logits, values: torch.Tensor, ids: torch.Tensor, is_whole: torch.Tensor
) -> Partial:
    """`values` may have been rounded since the statistics were taken."""
    logits, error = widened(values), None
    if values.itemsize < 4 and _was_rounded(source, values.dtype):
        error = logits.frexp().exponent.float().exp2() * torch.finfo(values.dtype).eps / 4
        if source.target_logits is not None:  # which is never rounded, and is often the best
            is_target = ids == source.target_ids[:, None]
            logits = source.target_logits[:, None].where(is_target, logits)
            error = error.masked_fill(is_target, 0)
        error = error.masked_fill(is_whole[:, None], 0) / source.temperature
    scaled = logits / source.temperature
    total = scaled.logsumexp(-1).where(is_whole, normaliser(source, source.temperature))
    logprobs = (scaled - total[:, None]).masked_fill(total.isneginf()[:, None], -math.inf)
    return Partial(logprobs, ids, is_whole, error)


def _was_rounded(source: Logits, dtype: torch.dtype) -> bool:
    """A model that computes in 16 bits loses nothing, and its float32 target logits show that."""
    if source.target_logits is None:
        return True
    targets = source.target_logits[source.target_logits.isfinite()]
    return len(targets) < _TELLING_TARGETS or not torch.equal(
        targets.to(dtype).to(targets), targets
    )


def _within(rows: Partial, own_size: int, vocab_size: int) -> Partial:
    if own_size == vocab_size or rows.ids is None:
        return rows
    outside = rows.ids >= vocab_size
    check_padding((rows.logprobs.exp() * outside).sum(-1), own_size, vocab_size)
    return rows._replace(
        logprobs=rows.logprobs.masked_fill(outside, -math.inf),
        ids=rows.ids.masked_fill(outside, -1),
    )


def _columns_of(ids: torch.Tensor, side: Partial) -> tuple[torch.Tensor, torch.Tensor]:
    """The column in which `side` has each id, and whether it has it at all."""
    if side.ids is None:
        return ids.clamp(min=0), ids >= 0
    ranked, order = side.ids.sort()
    at = torch.searchsorted(ranked, ids.contiguous()).clamp(max=ranked.shape[-1] - 1)
    return order.gather(-1, at), ranked.gather(-1, at) == ids


def _merged(side: Partial, columns: torch.Tensor, taken: torch.Tensor) -> Merged:
    chosen = side.logprobs.gather(-1, columns).masked_fill(~taken, -math.inf)
    # A whole row's rest is summed outright: 1 less the others would lose a small one.
    counts = torch.zeros_like(side.logprobs, dtype=torch.int8).scatter_add_(
        -1, columns, taken.to(torch.int8)
    )
    summed = _logsumexp(side.logprobs.masked_fill(counts > 0, -math.inf))

    def with_rest(logprobs: torch.Tensor, missing: torch.Tensor) -> torch.Tensor:
        rest = summed.where(side.is_whole, missing.clamp(min=0).log())
        return torch.cat([logprobs, rest[..., None]], -1)

    def missing(logprobs: torch.Tensor) -> torch.Tensor:
        return 1 - logprobs.detach().exp().sum(-1)

    if side.ids is None:
        best = torch.cat([chosen, summed[..., None]], -1)
        return Merged(best, best, best)
    error = 0 if side.error is None else side.error.gather(-1, columns)
    least, most = chosen - error, (chosen + error).clamp(max=0)
    excess = _logsumexp(chosen).clamp(min=0)[..., None]
    return Merged(
        with_rest(chosen - excess, missing(chosen).clamp(min=_NOISE)),
        with_rest(least, missing(most) - _NOISE),
        with_rest(most, missing(least).clamp(min=0) + _NOISE),
    )


def _logsumexp(logprobs: torch.Tensor) -> torch.Tensor:
    """Unlike torch's, its gradient is not NaN where a row is all -inf."""
    is_empty = logprobs.isneginf().all(-1)
    return (
        logprobs.masked_fill(is_empty[..., None], 0).logsumexp(-1).masked_fill(is_empty, -math.inf)
    )
