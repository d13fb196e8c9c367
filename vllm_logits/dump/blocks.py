"""Groups a corpus into blocks of consecutive items, each of which becomes one shard."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from vllm_logits.dump import tally
from vllm_logits.dump.encoder import ItemEncoder
from vllm_logits.dump.examples import Example
from vllm_logits.dump.readers.items import BadRecord, InputError, Item, format_place
from vllm_logits.dump.task import Task
from vllm_logits.tokens import Warnings

Encoded = tuple[Item, Example | BadRecord, Warnings]
Numbered = Iterator[tuple[int, Item]]
# This does what `encode_here` does, but may spread the work over other processes.
EncodeAll = Callable[[ItemEncoder, Numbered], Generator[Encoded, None, None]]

_T = TypeVar("_T")
_MAX_ITEMS = 1 << 14  # This bounds how many small records wait in memory for one shard.
_SPARSE_BYTES = 6  # A sparse vector takes this much for each weight with its id.


@dataclass
class Block:
    """The items of one shard. `checkpoint` says how many of the corpus's items end with it."""

    number: int
    examples: list[Example] = field(default_factory=list)
    rejects: list[dict[str, Any]] = field(default_factory=list)
    warnings: tally.Tally = field(default_factory=dict)
    checkpoint: dict[str, Any] = field(default_factory=dict)

    def reject(self, item: Item, cause: BadRecord) -> None:
        place = {"file": item.file, "line": item.line}
        self.rejects.append(place | {"cause": str(cause), "record": item.value})

    def check_none_rejected(self) -> None:
        for reject in self.rejects:
            place = format_place(reject["file"], reject["line"])
            raise InputError(
                f"{place}: {reject['cause'].removesuffix('.')}. "
                "To set bad records aside instead, give --on-error skip."
            )


def encode(encoder: ItemEncoder, number: int, item: Item) -> Encoded:
    warnings = dict(item.warnings)
    try:
        return item, encoder(item, number, warnings), warnings
    except BadRecord as error:
        return item, error, item.warnings


def encode_here(encoder: ItemEncoder, items: Numbered) -> Generator[Encoded, None, None]:
    """Encodes the items in order. Several threads help when a server renders the chats."""
    if (threads := encoder.model.threads) == 1:
        yield from (encode(encoder, number, item) for number, item in items)
        return
    failures: list[Exception] = []
    with ThreadPoolExecutor(threads) as pool:
        pending: collections.deque[Future[Encoded]] = collections.deque()
        for number, item in until_failure(items, failures):
            pending.append(pool.submit(encode, encoder, number, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)
    if failures:
        raise failures[0]


def until_failure(values: Iterable[_T], failures: list[Exception]) -> Iterator[_T]:
    """Ends at an exception, and notes it. Whoever reads ahead can then raise it in its turn."""
    try:
        yield from values
    except Exception as error:
        failures.append(error)


class BlockBuilder:
    """Groups encoded items. `offset` is how far it has come, for the progress bar."""

    def __init__(self, encoded: Iterator[Encoded], task: Task) -> None:
        self._encoded, self._task = encoded, task
        self._count, self.offset = 0, 0

    def take(self, count: int | None = None) -> Iterator[Encoded]:
        """Yields the next `count` items, or all that are left, each with its example."""
        for encoded in itertools.islice(self._encoded, count):
            self._count, self.offset = self._count + 1, encoded[0].offset
            yield encoded

    def blocks(self, first: int = 0) -> Iterator[Block]:
        """Yields blocks of about one shard's size, numbered from `first`."""
        task, block, filled = self._task, Block(first), 0
        size = task.shard_mib * 2**20
        for item, result, warnings in self.take():
            if isinstance(result, Example):
                block.examples.append(result)
                filled += result.token_ids.nbytes + len(repr(result.fields) if task.keep else "")
                filled += task.sparse * _SPARSE_BYTES if task.sparse else result.result_bytes
            else:
                block.reject(item, result)
                filled += len(repr(item.value))
                if task.on_error == "stop":
                    block.check_none_rejected()
            tally.add(block.warnings, item, warnings)
            block.checkpoint = {"items": self._count}
            if filled >= size or len(block.examples) + len(block.rejects) >= _MAX_ITEMS:
                yield block
                block, filled = Block(block.number + 1), 0
        if block.checkpoint:
            yield block
