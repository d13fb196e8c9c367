"""Groups a corpus into blocks of consecutive items, each of which becomes one shard."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from vllm_logits.dump import tally
from vllm_logits.dump.encoder import ItemEncoder
from vllm_logits.dump.examples import Example
from vllm_logits.dump.readers.items import BadRecord, InputError, Item, format_place
from vllm_logits.tokens import Warnings

Encoded = tuple[Item, Example | BadRecord, Warnings]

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


class BlockBuilder:
    """Encodes items and groups them. `offset` is how far it has read, for the progress bar."""

    def __init__(self, items: Iterable[Item], encoder: ItemEncoder) -> None:
        self._items, self._encoder = enumerate(items), encoder
        self._count, self.offset = 0, 0

    def take(self, count: int | None = None) -> Iterator[Encoded]:
        """Yields the next `count` items, or all that are left, each with its example."""
        for encoded in self._encode_all(itertools.islice(self._items, count)):
            self._count, self.offset = self._count + 1, encoded[0].offset
            yield encoded

    def blocks(self, first: int = 0) -> Iterator[Block]:
        """Yields blocks of about one shard's size, numbered from `first`."""
        task, block, filled = self._encoder.task, Block(first), 0
        size = task.shard_mib * 2**20
        for item, result, warnings in self.take():
            if isinstance(result, Example):
                block.examples.append(result)
                filled += result.token_ids.nbytes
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

    def _encode_all(self, items: Iterator[tuple[int, Item]]) -> Iterator[Encoded]:
        """Encodes the items in order. Several threads help when a server renders the chats."""
        if (threads := self._encoder.model.threads) == 1:
            yield from itertools.starmap(self._encode, items)
            return
        with ThreadPoolExecutor(threads) as pool:
            pending: collections.deque[Future[Encoded]] = collections.deque()
            for number, item in items:
                pending.append(pool.submit(self._encode, number, item))
                if len(pending) > 2 * threads:
                    yield pending.popleft().result()
            yield from (each.result() for each in pending)

    def _encode(self, number: int, item: Item) -> Encoded:
        warnings = dict(item.warnings)
        try:
            return item, self._encoder(item, number, warnings), warnings
        except BadRecord as error:
            return item, error, item.warnings
