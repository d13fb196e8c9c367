"""Describes the rows to compute as arrays, so that no later stage loops over requests.

A *segment* is the rows of one part of one request in one engine step.
"""

import dataclasses
import functools
import itertools
import operator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from vllm_logits.arrays import AGGREGATES, ARRAYS, OPTIONS, Wanted
from vllm_logits.compute.budget import working_bytes
from vllm_logits.compute.kernels.layout import offsets_of
from vllm_logits.request.columns import HeadShape, row_bytes
from vllm_logits.request.spec import ViewSpec

Integers = NDArray[np.int64]

# Wider types come first, so that in this order a narrower one never leaves them misaligned.
DTYPE_ORDER = ("float32", None, "bfloat16", "float16")
NO_LENS = -1
IS_AGGREGATE = np.array([name in AGGREGATES for name in ARRAYS])
# This is a view as one element of a structured array. `options_of` fills it.
VIEW_OPTIONS = np.dtype(
    [
        ("temperature", np.float32),
        ("seed", np.int64),
        ("has_ids_by_row", bool),
        ("lens", np.int64),
        *((option, np.int64) for option in OPTIONS),
        ("needs_head", bool),
        ("dtype", np.int8),  # This is an index into `DTYPE_ORDER`.
        ("working_bytes", np.int64),
        ("row_bytes", np.int64, len(ARRAYS)),  # It is 0 for an array that the view lacks.
    ],
    align=True,
)


def options_of(view: ViewSpec, head: HeadShape) -> tuple[Any, ...]:
    """Returns the fields of `VIEW_OPTIONS` for a view."""
    lens, sizing = NO_LENS if view.lens is None else view.lens, _sizing_options(view.wanted, head)
    return view.temperature, view.seed, view.has_ids_by_row, lens, *sizing


@functools.lru_cache(maxsize=4096)
def _sizing_options(wanted: Wanted, head: HeadShape) -> tuple[Any, ...]:
    options = (getattr(wanted, option) for option in OPTIONS)
    sizes = working_bytes(wanted, head), _bytes_of_each_array(wanted, head)
    return *options, wanted.needs_head, DTYPE_ORDER.index(wanted.dtype), *sizes


@functools.lru_cache(maxsize=4096)
def _bytes_of_each_array(wanted: Wanted, head: HeadShape) -> tuple[int, ...]:
    return tuple(row_bytes(wanted, head).get(name, 0) for name in ARRAYS)


@dataclasses.dataclass(eq=False)
class Segments:
    """S segments, whose rows are laid end to end. Each array field has an entry for each segment.

    Attributes:
        head: The types that the model's configuration predicts.
        pools_each_row: Leaves aggregates such as `pooled` unreduced, for the front end to reduce.
        views: Each segment's `ViewSpec`, as an array of objects.
        options: The same views, as `VIEW_OPTIONS`.
        firsts: The number of each segment's first row within its view.
        counts: The number of rows in each segment.
    """

    head: HeadShape
    pools_each_row: bool
    views: NDArray[np.object_]
    options: NDArray[np.void]
    firsts: Integers
    counts: Integers

    @staticmethod
    def whole(views: list[ViewSpec], head: HeadShape, pools_each_row: bool = False) -> "Segments":
        """Returns a segment with all the rows of each view."""
        options = np.array([options_of(view, head) for view in views], VIEW_OPTIONS)
        counts = np.array([view.num_rows for view in views])
        objects = np.fromiter(views, object)
        return Segments(head, pools_each_row, objects, options, np.zeros_like(counts), counts)

    def __len__(self) -> int:
        return len(self.counts)

    def take(self, indices: Integers) -> Self:
        """Returns the segments at these indices, with any fields that a subclass adds."""
        arrays: dict[str, Any] = {
            name: value.take(indices)
            for name in self.__dataclass_fields__
            if isinstance(value := getattr(self, name), np.ndarray)
        }
        return dataclasses.replace(self, **arrays)

    @property
    def needs_head(self) -> bool:
        """Whether the LM head runs. It is meant for one pass, whose segments all agree on that."""
        return bool(self.options["needs_head"][0])

    @property
    def has_lens(self) -> bool:
        """Whether the head's input comes from layers. The segments of a pass agree on this too."""
        return bool(self.options["lens"][0] != NO_LENS)

    @functools.cached_property
    def starts(self) -> Integers:
        """`[S + 1]`, the first row of each segment, and then the number of all rows."""
        return offsets_of(self.counts)

    @functools.cached_property
    def owners(self) -> Integers:
        """`[rows]`, the segment of each row."""
        return np.arange(len(self)).repeat(self.counts)

    @functools.cached_property
    def within(self) -> Integers:
        """`[rows]`, the number of each row within its segment."""
        return np.arange(len(self.owners)) - self.starts[self.owners]

    @property
    def pool_slots(self) -> Integers:
        """`[S]`, the number of rows of running maxima that each segment keeps on the device."""
        return self.options["max_pool"] * (self.counts if self.pools_each_row else 1)

    def row_bytes(self, head: HeadShape) -> Integers:
        """Returns `[S, arrays]`, the size of one row of each of `ARRAYS` under this LM head."""
        if head == self.head:
            return self.options["row_bytes"]
        wanted = map(operator.attrgetter("wanted"), self.views)
        return np.array(list(map(_bytes_of_each_array, wanted, itertools.repeat(head))))

    def array_bytes(self, head: HeadShape) -> Integers:
        """Returns `[S, arrays]`, the size of each segment's part of each of `ARRAYS`."""
        counts = self.counts[:, None]
        rows = counts if self.pools_each_row else np.where(IS_AGGREGATE, 1, counts)
        return self.row_bytes(head) * rows
