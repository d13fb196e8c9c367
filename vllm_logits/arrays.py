"""The table of the arrays that a result can hold.

Sizes and limits, the wire formats, stores and the names in `allowed_views` all follow from it.
docs/architecture.md says how to add an array.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch


class Wanted(NamedTuple):
    """The options of a `View` that decide which arrays it returns, under the same names.

    `gather` and `layers` are counts here, and `needs_head` is a property of the `View`.
    """

    top_k: int = 0
    gather: int = 0
    sample: int = 0
    max_pool: bool = False
    dense: bool = False
    hidden: bool = False
    layers: int = 0
    dtype: str | None = None
    needs_head: bool = True


class Aggregation(NamedTuple):
    """How an *aggregate* is formed: an array that has one value for all the rows together."""

    reduce: Callable[[torch.Tensor, int], torch.Tensor]  # Reduces a tensor along a dimension.
    merge: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # Combines two partial results.
    identity: float  # This is the result for no rows.


class ArraySpec(NamedTuple):
    """One array of a result. `Logits` has a field of the same name, and documents it.

    Attributes:
        option: The view option that adds the array, or None if it comes with every view.
        dtype: None stands for the view's `dtype`, which by default is the one the model computes.
        shape: The dimensions after the rows. Each is "vocab_size", "hidden_size" or a field of
            `Wanted`. A field that is a tuple counts as its length.
        needs_head: Whether the array is computed from logits, so that the LM head must run.
        working_bytes: The device memory that computing each value takes, for `compute/budget.py`.
        aggregation: If this is set, the array is an aggregate, and has no dimension of rows.
    """

    option: str | None
    dtype: torch.dtype | None
    shape: tuple[str, ...] = ()
    needs_head: bool = True
    working_bytes: int = 0
    aggregation: Aggregation | None = None


_MAXIMUM = Aggregation(torch.amax, torch.maximum, -torch.inf)

ARRAYS = {
    "dense": ArraySpec("dense", None, ("vocab_size",)),
    # torch.topk needs this much memory to find a large top k.
    "top_ids": ArraySpec("top_k", torch.int32, ("top_k",), working_bytes=192),
    "top_logits": ArraySpec("top_k", None, ("top_k",)),
    "tail_logprobs": ArraySpec("top_k", torch.float32),
    # A gathered or sampled value takes its id, the value, and the value in another dtype.
    "gathered": ArraySpec("gather", None, ("gather",), working_bytes=12),
    "sample_ids": ArraySpec("sample", torch.int32, ("sample",), working_bytes=12),
    "pooled": ArraySpec("max_pool", None, ("vocab_size",), aggregation=_MAXIMUM),
    "hidden": ArraySpec("hidden", None, ("hidden_size",), needs_head=False),
    # A value is copied out of its layer, then into its place, and then to another dtype.
    "residuals": ArraySpec(
        "layers", None, ("layers", "hidden_size"), needs_head=False, working_bytes=12
    ),
    "target_ids": ArraySpec(None, torch.int64, needs_head=False),
    "target_logits": ArraySpec(None, torch.float32),
    "target_ranks": ArraySpec(None, torch.int32),
    "logsumexp": ArraySpec(None, torch.float32),
    "entropy": ArraySpec(None, torch.float32),
}

AGGREGATES = {name: array.aggregation for name, array in ARRAYS.items() if array.aggregation}
PER_ROW = tuple(name for name in ARRAYS if name not in AGGREGATES)


def _options(test: Callable[[ArraySpec], bool]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(x.option for x in ARRAYS.values() if x.option and test(x)))


HEAD_OPTIONS = _options(lambda array: array.needs_head)
HEADLESS_OPTIONS = _options(lambda array: not array.needs_head)
OPTIONS = tuple(name for name in Wanted._fields if name in HEAD_OPTIONS + HEADLESS_OPTIONS)
# These options return a value for each of some token ids, so `max_ids_per_row` limits them.
NARROW_OPTIONS = _options(lambda array: array.shape == (array.option,))
# These options return whole rows of logits or hidden states, which disclose the model's weights.
WIDE_OPTIONS = _options(lambda array: "vocab_size" in array.shape or "hidden_size" in array.shape)


def merge_aggregates(
    first: Mapping[str, torch.Tensor], second: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Returns the aggregates of two sets of rows together, by name. Either mapping may be empty."""
    both = first.keys() & second.keys()
    return {**first, **second} | {x: AGGREGATES[x].merge(first[x], second[x]) for x in both}
