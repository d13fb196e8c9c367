"""Divides the setting `max_gpu_bytes` among its uses, and says what computing a row takes."""

from typing import NamedTuple

import torch

from vllm_logits.request.columns import Column, Wanted
from vllm_logits.request.settings import Settings

MAX_CHUNK_ROWS = 256  # This is enough to keep the head's product compute-bound.
# Beside a logit itself, for the head's temporaries and then for those of the torch kernels.
_BYTES_PER_LOGIT, _BYTES_PER_DRAWN_LOGIT = 10, 6
# A gathered or sampled value has an id, the value, and the value in another dtype.
_BYTES_PER_VALUE = 12
_BYTES_PER_TOP_ID = 192  # Torch needs this to find a large top k.


class Budget(NamedTuple):
    """The most bytes that each use may take on the device.

    Attributes:
        chunk: The logits of one chunk, and the temporaries of its views.
        pooled: A pass's running maxima, for `max_pool`.
        copies: Raw rows that are kept while vLLM's sampler writes over the originals.
        in_transit: Results that wait for their copy to the host.
    """

    chunk: int
    pooled: int
    copies: int
    in_transit: int

    @classmethod
    def of(cls, settings: Settings) -> "Budget":
        eighth = settings.max_gpu_bytes >> 23 << 20  # in whole MiB
        return cls(chunk=4 * eighth, pooled=eighth, copies=eighth, in_transit=2 * eighth)


DEFAULT = Budget.of(Settings())


def working_bytes(wanted: Wanted, logits: Column) -> int:
    """Returns the most that one row of this view adds to its chunk's memory."""
    size = logits.dtype.itemsize
    per_logit = size + _BYTES_PER_LOGIT
    per_logit += size * wanted.dense + _BYTES_PER_DRAWN_LOGIT * bool(wanted.sample)
    values = (wanted.gather + wanted.sample) * _BYTES_PER_VALUE + wanted.top_k * _BYTES_PER_TOP_ID
    return logits.shape[0] * per_logit + values


def pooled_bytes(logits: Column) -> int:
    """Returns the size of one pooled row, with its copy in another dtype."""
    return logits.row_bytes + 4 * logits.shape[0]


def needed_bytes(settings: Settings, logits: Column, max_sampled: int) -> int:
    """Returns how much of the budget the allowed views can use, with this many sampled rows."""
    allowed = settings.allowed_views
    budget, widest = Budget.of(settings), Column(torch.float32, logits.shape)
    ids = int(min(settings.ids_per_row, budget.chunk))
    top_k, gather, sample = (ids * (view in allowed) for view in ("top_k", "gather", "sample"))
    costliest = Wanted("dense" in allowed, top_k, gather, sample, "max_pool" in allowed)
    row = working_bytes(costliest, widest)
    # The row that a prompt's first token is drawn from may be wanted by two parts.
    most = Budget(
        chunk=MAX_CHUNK_ROWS * row,
        pooled=MAX_CHUNK_ROWS * pooled_bytes(widest) * costliest.max_pool,
        copies=2 * max_sampled * logits.row_bytes,
        in_transit=budget.in_transit,
    )
    return sum(map(min, budget, most))
