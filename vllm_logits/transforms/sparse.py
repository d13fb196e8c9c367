"""Logits as term weights for retrieval."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from vllm_logits.checks import check_count, refuse
from vllm_logits.logits import Logits
from vllm_logits.transforms._known import Ids, Known, Source, id_mask

_LEAST_LOGPROB = -12.0  # what a token counts as if no row makes it likelier
# Both were chosen on a few dozen passages, with SmolLM2-135M.
_NATS_PER_UNIT, _SURPRISAL_WEIGHT = 3.0, 0.4


class SparseVector(NamedTuple):
    """Highest weight first, and lower id first among equals. Every weight is above zero."""

    ids: torch.Tensor
    weights: torch.Tensor


def sparse_vector(
    logits: Source,
    allowed_ids: Ids | None = None,
    top_n: int | None = None,
    scale: float | None = None,
) -> SparseVector:
    """One text's vector: log(1 + relu(x)) of each token's highest logit over the rows.

    Args:
        logits: A `[V]` or `[R, V]` tensor, or a result with `pooled`, `dense` or top-k rows.
            All the rows are one text's, so give a batch's `pooled` a row at a time.
        allowed_ids: Keep only these tokens.
        top_n: Keep at most this many.
        scale: Multiply by this and round to integers, as an impact index takes them.
    """
    _check_scale(scale)
    has_pooled = isinstance(logits, Logits) and logits.pooled is not None
    known = Known.of(
        logits.arrays()["pooled"] if isinstance(logits, Logits) and has_pooled else logits
    )
    if known.values.ndim > 2 or not known.values.numel():
        refuse("logits", "of shape [V] or [R, V], for one text", list(known.values.shape))
    rows = known.values.reshape(-1, known.values.shape[-1])
    if known.ids is None:
        pooled = rows.amax(0)
    else:
        pooled = rows.new_full((known.vocab_size,), -math.inf)
        pooled = pooled.scatter_reduce(0, known.ids.flatten(), rows.flatten(), "amax")
    if allowed_ids is not None:
        allowed = id_mask(allowed_ids, known.vocab_size, pooled.device, "allowed_ids")
        pooled = pooled.masked_fill(~allowed, -math.inf)

    ids = _best_ids(pooled, top_n)
    # A token that a row leaves out is no higher than that row's last.
    cut = pooled[ids[-1]] if len(ids) == top_n else 0
    known.require(known.values[..., -1] <= cut, "sparse_vector")
    return _vector(ids, pooled[ids].log1p(), scale)


def sparse_background(texts: Iterable[Logits]) -> torch.Tensor:
    """`[V]`, how likely each token usually gets: the mean of its highest log-probabilities."""
    if not (results := _results(texts)):
        refuse("texts", "one or more results", texts)
    return functools.reduce(torch.add, map(_highest_logprobs, results)) / len(results)


def sparse_vectors(
    texts: Iterable[Logits],
    background: torch.Tensor | None = None,
    top_n: int | None = 128,
    scale: float | None = None,
) -> list[SparseVector]:
    """A vector for each text, from a language model that was not trained for retrieval.

    Raw logits have no natural zero, and put the same common tokens first in every text. Here a
    token gets weight if the text makes it likelier than the background does, and if it is in the
    text and the model did not expect it. This is the method of `dump --sparse`.

    Args:
        texts: A result with `top_k` or `dense` rows for each text. `dump` uses `top_k=128`.
        background: `store.background`, or what `sparse_background` gives; by default, that of
            these texts. Queries and documents must have the same one.
        top_n: Keep at most this many tokens of each.
        scale: Multiply by this and round to integers, as an impact index takes them.
    """
    _check_scale(scale)
    results, vectors = _results(texts), []
    if background is None and len(results) < 2:
        raise ValueError("One text cannot be its own background. Pass background.")
    background = sparse_background(results) if background is None else background
    for rows in results:
        highest = _highest_logprobs(rows)
        if background.shape != highest.shape:
            refuse("background", f"of shape {list(highest.shape)}", list(background.shape))
        weights = ((highest - background.to(highest)).relu() / _NATS_PER_UNIT).log1p()
        is_own = rows.target_ids >= 0
        surprisal = (-rows.target_logprobs[is_own]).nan_to_num(posinf=-_LEAST_LOGPROB)
        own = torch.zeros_like(weights).scatter_reduce(
            0, rows.target_ids[is_own], surprisal, "amax"
        )
        weights += _SURPRISAL_WEIGHT * own
        vectors.append(_vector(ids := _best_ids(weights, top_n), weights[ids], scale))
    return vectors


def _results(texts: Iterable[Logits]) -> list[Logits]:
    results = [texts] if isinstance(texts, Logits | torch.Tensor) else list(texts)
    for rows in results:
        if not isinstance(rows, Logits) or rows.target_logits is None:
            refuse("texts", "a result with top_k or dense rows for each text", rows)
    return results  # type: ignore[return-value]


def _highest_logprobs(rows: Logits) -> torch.Tensor:
    known = Known.of(rows)
    if (logprobs := known.logprobs(rows.temperature).float()).isnan().any():
        raise ValueError("The logits hold NaN or infinity. Run the model in a wider dtype.")
    least = logprobs.new_full((known.vocab_size,), _LEAST_LOGPROB)
    if known.ids is None:
        return least.maximum(logprobs.amax(0))
    return least.scatter_reduce(0, known.ids.flatten(), logprobs.flatten(), "amax")


def _check_scale(scale: float | None) -> None:
    if scale is not None and not 0 < scale < math.inf:
        refuse("scale", "a number above 0, such as 100", scale)


def _best_ids(values: torch.Tensor, top_n: int | None) -> torch.Tensor:
    [ids] = (values > 0).nonzero(as_tuple=True)
    ids = ids[values[ids].argsort(descending=True, stable=True)]
    return ids if top_n is None else ids[: check_count("top_n", top_n)]


def _vector(ids: torch.Tensor, weights: torch.Tensor, scale: float | None) -> SparseVector:
    if scale is None:
        return SparseVector(ids, weights)
    weights = (weights * scale).round().long()
    return SparseVector(ids[weights > 0], weights[weights > 0])
