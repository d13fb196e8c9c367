"""Estimates how large results can get, and checks that the host can hold them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from vllm_logits.arrays import AGGREGATES, ARRAYS, Wanted
from vllm_logits.checks import OptionError
from vllm_logits.logits import dtype_name
from vllm_logits.memory import available_bytes, format_bytes, total_bytes
from vllm_logits.request.columns import Column, HeadShape, columns
from vllm_logits.request.spec import Spec

_ALWAYS_FITS = 32 << 20  # Results up to this size are accepted without checking free memory.
_OPTION_OF = {name: f".{array.option}" for name, array in ARRAYS.items() if array.option}

Specs = Sequence[tuple[Spec, int]]  # Each spec comes with its number of choices, `n`.


class ShortOfMemory(OptionError):
    """The host has enough memory for the results, but too little of it is free at the moment."""


class Cost(NamedTuple):
    """The largest size that one array of one part can have, summed over the requests of a call.

    Attributes:
        option: The option that requested the array, such as `logits.prompt.dense`.
        encoding: The array's encoding over HTTP, if it does not follow the rest of the reply.
    """

    option: str
    of_prompt: bool
    column: Column
    rows: int
    encoding: str | None = None

    @property
    def bytes(self) -> int:
        return self.rows * self.column.row_bytes


def costs(specs: Specs) -> list[Cost]:
    # The prompts of a call mostly want the same arrays, so their rows are counted together first.
    by_kind: dict[tuple[str, bool, Wanted, HeadShape], list[int]] = {}
    for spec, n in specs:
        for part in spec.parts.values():
            of_prompt, view = part.source == "prompt", part.view
            counts = by_kind.setdefault((part.option, of_prompt, view.wanted, part.head), [0, 0, 0])
            copies = 1 if of_prompt else n
            counts[0] += copies
            counts[1] += copies * view.num_rows
            counts[2] += view.num_rows if view.positions else 0
    rows: Counter[tuple[str, bool, str, Column]] = Counter()
    for (option, of_prompt, wanted, head), (results, all_rows, with_positions) in by_kind.items():
        for array, column in columns(wanted, head).items():
            rows[option, of_prompt, array, column] += results if array in AGGREGATES else all_rows
        if with_positions:
            rows[option, of_prompt, "positions", Column(torch.int64)] += with_positions
    return [
        Cost(f"logits.{option}{_OPTION_OF.get(array, '')}", of_prompt, column, count)
        for (option, of_prompt, array, column), count in rows.items()
    ]


def check_host_memory(arrays: list[Cost], rows_in_a_step: int) -> None:
    total = sum(cost.bytes for cost in arrays)
    if total <= _ALWAYS_FITS:
        return
    # One step's rows are on their way from the worker while the earlier ones are held.
    in_transit = sum(min(cost.rows, rows_in_a_step) * cost.column.row_bytes for cost in arrays)
    if total + in_transit > (available := available_bytes()):
        error = too_large(
            arrays,
            f"with the rest of the results and their copy in transit that is "
            f"{format_bytes(total + in_transit)}, but the host has {format_bytes(available)} free",
            "send fewer prompts at a time",
        )
        raise error if total + in_transit > total_bytes() else ShortOfMemory(*error.args)


def too_large(arrays: Iterable[Cost], limit: str, remedy: str) -> OptionError:
    """Returns an error that names the largest array, the `limit` that it breaks, and remedies."""
    largest = max(arrays, key=lambda cost: cost.bytes)
    shape = "".join(f" x {size:,}" for size in largest.column.shape)
    narrower = "top_k or hidden" if largest.option.endswith(".dense") else "less"
    fewer_rows = "set start or spans" if largest.of_prompt else "lower max_tokens or n"
    return OptionError(
        largest.option,
        f"needs {format_bytes(largest.bytes)} ({largest.rows:,} rows{shape} x "
        f"{dtype_name(largest.column.dtype)}); {limit}. "
        f"Ask for {narrower}, {fewer_rows}, or {remedy}.",
    )
