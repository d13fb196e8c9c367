"""Divides the setting `max_gpu_bytes` among its uses, and estimates the memory of each row."""

import functools
import math
from typing import Any, NamedTuple

import torch

from vllm_logits.arrays import ARRAYS, NARROW_OPTIONS, OPTIONS, Wanted
from vllm_logits.request.columns import Column, HeadShape, columns
from vllm_logits.request.layers import MAX_LAYERS
from vllm_logits.request.settings import Settings

MAX_CHUNK_ROWS = 256  # This is enough to keep the head's product compute-bound.
# These are the bytes of temporaries per logit: for the LM head and the torch kernels, and in
# addition for a row that is sampled from.
_BYTES_PER_LOGIT, _BYTES_PER_DRAWN_LOGIT = 10, 6


class Budget(NamedTuple):
    """The most bytes that each use may take on the device.

    Attributes:
        chunk: The logits of one chunk, and the temporaries of its views.
        pooled: The running maxima of `max_pool`.
        copies: Copies of raw logits, since vLLM's sampler overwrites the originals.
        in_transit: Results that wait for their copy to the host.
    """

    chunk: int
    pooled: int
    copies: int
    in_transit: int

    @classmethod
    def of(cls, settings: Settings) -> "Budget":
        eighth = settings.max_gpu_bytes >> 23 << 20  # This rounds down to whole MiB.
        return cls(chunk=4 * eighth, pooled=eighth, copies=eighth, in_transit=2 * eighth)


DEFAULT = Budget.of(Settings())


@functools.lru_cache(maxsize=4096)
def working_bytes(wanted: Wanted, head: HeadShape) -> int:
    """Returns the most that one row of this view adds to its chunk's memory."""
    size = head.logits.dtype.itemsize
    per_logit = size + _BYTES_PER_LOGIT
    per_logit += size * wanted.dense + _BYTES_PER_DRAWN_LOGIT * bool(wanted.sample)
    arrays = columns(wanted, head).items()
    values = sum(ARRAYS[name].working_bytes * math.prod(column.shape) for name, column in arrays)
    return head.vocab_size * per_logit + values


def pooled_bytes(logits: Column) -> int:
    """Returns the size of one pooled row, with its copy in another dtype."""
    return logits.row_bytes + 4 * logits.shape[0]


def needed_bytes(settings: Settings, logits: Column, max_sampled: int) -> int:
    """Returns how much of the budget the allowed views can use, with this many sampled rows."""
    budget, widest = Budget.of(settings), Column(torch.float32, logits.shape)
    ids = int(min(settings.ids_per_row, budget.chunk))
    allowed = (option for option in OPTIONS if option in settings.allowed_views)
    options: dict[str, Any] = {x: ids if x in NARROW_OPTIONS else True for x in allowed}
    costliest = Wanted(**options)._replace(layers=MAX_LAYERS if settings.layers else 0)
    # The hidden size is not known here, so the vocabulary's size stands in for it.
    row = working_bytes(costliest, HeadShape(widest, widest))
    # The row that a prompt's first token is drawn from may be wanted by two parts.
    most = Budget(
        chunk=MAX_CHUNK_ROWS * row,
        pooled=MAX_CHUNK_ROWS * pooled_bytes(widest) * costliest.max_pool,
        copies=2 * max_sampled * logits.row_bytes,
        in_transit=budget.in_transit,
    )
    return sum(map(min, budget, most))
