"""Logits as term weights for retrieval."""

import math
from typing import NamedTuple

import torch

from vllm_logits.checks import check_count, refuse
from vllm_logits.logits import Logits
from vllm_logits.transforms._known import Ids, Known, Source, id_mask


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
        allowed_ids: Keep only these tokens.
        top_n: Keep at most this many.
        scale: Multiply by this and round to integers, as an impact index takes them.
    """
    if scale is not None and not 0 < scale < math.inf:
        refuse("scale", "a number above 0, such as 100", scale)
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

    limit = None if top_n is None else check_count("top_n", top_n)
    [ids] = (pooled > 0).nonzero(as_tuple=True)
    ids = ids[pooled[ids].argsort(descending=True, stable=True)][:limit]
    # A token that a row leaves out is no higher than that row's last.
    cut = pooled[ids[-1]] if len(ids) == limit else 0
    known.require(known.values[..., -1] <= cut, "sparse_vector")
    weights = pooled[ids].log1p()
    if scale is None:
        return SparseVector(ids, weights)
    weights = (weights * scale).round().long()
    return SparseVector(ids[weights > 0], weights[weights > 0])
