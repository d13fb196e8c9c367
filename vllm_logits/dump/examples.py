"""A record on its way through a scorer: its tokens before, and its rows after."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_logits.dump.readers.items import Item
from vllm_logits.logits import Logits
from vllm_logits.store import Record


@dataclass(frozen=True)
class Example:
    """A record that is ready to be scored.

    Attributes:
        number: The item's place in the corpus.
        positions: Of the wanted rows. With --generate, of the most that it may get.
        result_bytes: The most that its rows take.
    """

    id: str | int
    number: int
    item: Item
    token_ids: NDArray[np.int32]
    positions: NDArray[np.int32]
    result_bytes: int


@dataclass(frozen=True)
class Scored:
    """`was_cut` says that an answer reached its limit before its end."""

    record: Record
    was_cut: bool = False


def scored(example: Example, rows: Logits) -> Scored:
    return Scored(Record(example.id, torch.from_numpy(example.token_ids), rows))


def answered(example: Example, choice: Any) -> Scored:
    """The row behind the first generated token is that of the prompt's last position."""
    token_ids = torch.tensor([*example.token_ids.tolist(), *choice.token_ids], dtype=torch.int32)
    rows = dataclasses.replace(choice.logits, start=len(example.token_ids) - 1)
    return Scored(Record(example.id, token_ids, rows), choice.finish_reason == "length")


def add_to_checksum(checksum: Any, example: Example) -> None:
    for array in (example.token_ids, example.positions):
        checksum.update(len(array).to_bytes(8, "little") + array.astype("<i4").tobytes())


def example_of(token_ids: list[int]) -> Example:
    """For a text of our own, with a row for each position."""
    ids, positions = np.array(token_ids, np.int32), np.arange(len(token_ids), dtype=np.int32)
    return Example(0, 0, Item("", 0, 0, None), ids, positions, 0)
