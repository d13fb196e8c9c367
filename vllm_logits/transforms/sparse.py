"""Turns logits into sparse vectors of term weights, for retrieval."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from vllm_logits.checks import check_count, refuse
from vllm_logits.logits import Logits
from vllm_logits.transforms.known import Ids, KnownLogits, Source

_MIN_LOGPROB = -12.0  # A token that is less likely, or outside the top k, counts as this.
# These two weights of `sparse_vectors` were tuned on a few dozen passages, with SmolLM2-135M.
_NATS_PER_UNIT, _SURPRISAL_WEIGHT = 3.0, 0.4


class SparseVector(NamedTuple):
    """Token ids and their positive weights, sorted by descending weight and then by id."""

    ids: torch.Tensor
    weights: torch.Tensor


def sparse_vector(
    logits: Source,
    allowed_ids: Ids | None = None,
    top_n: int | None = None,
    scale: float | None = None,
) -> SparseVector:
    """Returns one text's vector: log(1 + relu(x)) of each token's highest logit over the rows.

    Args:
        logits: A `[V]` or `[R, V]` tensor, or a result with `pooled`, `dense` or top-k rows.
            All rows count as one text, so pass a batch's `pooled` one row at a time.
        allowed_ids: Keep only these tokens.
        top_n: Keep at most this many.
        scale: Multiply by this and round to integers, as an impact index takes them.
    """
    pooled = logits.pooled if isinstance(logits, Logits) else None
    known = KnownLogits.of(logits if pooled is None else pooled)
    if known.values.ndim > 2 or not known.values.numel():
        refuse("logits", "of shape [V] or [R, V], for one text", list(known.values.shape))
    pooled = known.max_over_rows(known.values, -math.inf)
    if allowed_ids is not None:
        pooled = pooled.masked_fill(~known.id_mask(allowed_ids, "allowed_ids"), -math.inf)

    ids = _best_ids(pooled, top_n)
    if known.ids is not None:
        # A row's omitted tokens rank after its last: lower, or equal with a higher id. The vector
        # is exact if they all have no weight, or rank after the last token of a full vector.
        last = known.values[:, -1]
        # Rounding to 16 bits can tie logits that differed, so the highest tied id counts as last.
        last_ids = (known.ids * (known.values == last[:, None])).amax(-1)
        cut, cut_id = (pooled[ids[-1]], ids[-1]) if len(ids) == top_n else (0, 0)
        known.require((last < cut) | ((last == cut) & (last_ids >= cut_id)), "sparse_vector")
    return _vector(ids, pooled[ids].log1p(), scale)


def sparse_background(texts: Iterable[Logits]) -> torch.Tensor:
    """Returns `[V]`, each token's highest log-probability in a text, averaged over the texts."""
    if not (results := _results(texts)):
        refuse("texts", "one or more results", texts)
    return functools.reduce(torch.add, map(_highest_logprobs, results)) / len(results)


def sparse_vectors(
    texts: Iterable[Logits],
    background: torch.Tensor | None = None,
    top_n: int | None = 128,
    scale: float | None = None,
) -> list[SparseVector]:
    """Returns a vector for each text, from a language model that was not trained for retrieval.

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
    results, vectors = _results(texts), []
    if background is None and len(results) < 2:
        raise ValueError("One text cannot be its own background. Pass background.")
    background = sparse_background(results) if background is None else background
    for rows in results:
        highest = _highest_logprobs(rows)
        if background.shape != highest.shape:
            refuse("background", f"of shape {list(highest.shape)}", list(background.shape))
        weights = ((highest - background.to(highest)).relu() / _NATS_PER_UNIT).log1p()
        has_target = rows.target_ids >= 0
        surprisal = (-rows.target_logprobs[has_target]).nan_to_num(posinf=-_MIN_LOGPROB)
        own = torch.zeros_like(weights).scatter_reduce(
            0, rows.target_ids[has_target], surprisal, "amax"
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
    known = KnownLogits.of(rows)
    if (logprobs := known.logprobs(rows.temperature).float()).isnan().any():
        raise ValueError("The logits hold NaN or infinity. Run the model in a wider dtype.")
    return known.max_over_rows(logprobs, _MIN_LOGPROB)


def _best_ids(values: torch.Tensor, top_n: int | None) -> torch.Tensor:
    [ids] = (values > 0).nonzero(as_tuple=True)
    ids = ids[values[ids].argsort(descending=True, stable=True)]
    return ids if top_n is None else ids[: check_count("top_n", top_n)]


def _vector(ids: torch.Tensor, weights: torch.Tensor, scale: float | None) -> SparseVector:
    if scale is None:
        return SparseVector(ids, weights)
    if not 0 < scale < math.inf:
        refuse("scale", "a number above 0, such as 100", scale)
    weights = (weights * scale).round().long()
    return SparseVector(ids[weights > 0], weights[weights > 0])
