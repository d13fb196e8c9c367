"""A record before it is scored, as an `Example`, and after, as a `Result`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vllm_logits.dump.readers.items import BadRecord, Item
from vllm_logits.store import Record


@dataclass(frozen=True)
class Example:
    """A record that is ready to be scored.

    Attributes:
        number: The item's place in the corpus.
        positions: The positions of the wanted rows. With --generate, those of the longest answer.
        result_bytes: The most memory that those rows can take.
        loss_mask, fields: As in `Record`.
    """

    id: str | int
    number: int
    item: Item
    token_ids: NDArray[np.int32]
    positions: NDArray[np.int32]
    result_bytes: int
    loss_mask: NDArray[np.bool_] | None = None
    fields: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Scored:
    """A finished record. `was_cut` says that a generated answer ran into its limit on tokens."""

    record: Record
    was_cut: bool = False


Result = Scored | BadRecord
# A scorer takes examples as it has room for them, and yields their results in the same order.
Scorer = Callable[[Iterable[Example]], Iterator[Result]]


def record_of(result: Result) -> Record:
    if isinstance(result, BadRecord):
        raise result
    return result.record


def add_to_checksum(checksum: Any, example: Example) -> None:
    for array in (example.token_ids, example.positions):
        checksum.update(len(array).to_bytes(8, "little") + array.astype("<i4").tobytes())


def example_of(token_ids: list[int]) -> Example:
    """Returns an example that is not from the input, with a row for each position."""
    ids, positions = np.array(token_ids, np.int32), np.arange(len(token_ids), dtype=np.int32)
    return Example(0, 0, Item(0, None), ids, positions, 0)
