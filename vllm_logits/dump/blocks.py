"""Cuts a corpus into blocks of consecutive items, each of which becomes one shard."""

import collections
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from vllm_logits.dump import tally
from vllm_logits.dump.examples import Example
from vllm_logits.dump.items import BadRecord, InputError, Item, Warnings
from vllm_logits.store import StoreError

Encode = Callable[[Item, int, Warnings], Example]
_Encoded = tuple[Item, Example | BadRecord, Warnings]

_MAX_ITEMS = 1 << 14  # bounds what waits in memory for one shard


@dataclass
class Block:
    """`checkpoint` counts the corpus's items up to this block's end, and has their checksum."""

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
            raise InputError(
                f"{reject['file']}, line {reject['line']}: {reject['cause'].removesuffix('.')}. "
                "To set bad records aside instead, give --on-error skip."
            )


class Cutter:
    def __init__(self, items: Iterable[Item]) -> None:
        self._items, self._digest = iter(items), hashlib.sha256()
        self._count, self.offset = 0, 0

    def take(self, count: int) -> Iterator[Item]:
        """Passes items that the store already holds."""
        for item in itertools.islice(self._items, count):
            self._note(item)
            yield item

    def skip(self, checkpoint: dict[str, Any]) -> None:
        """Passes the items that `checkpoint` counts, which must be the same as they were."""
        collections.deque(self.take(checkpoint.get("items", 0)), maxlen=0)
        if checkpoint and self.checkpoint() != checkpoint:
            raise StoreError(
                f"The input's first {checkpoint['items']:,} records, which the store already "
                "holds, have changed. Restore them, or dump into a new folder."
            )

    def checkpoint(self) -> dict[str, Any]:
        return {"items": self._count, "sha256": self._digest.hexdigest()}

    def blocks(
        self,
        first: int,
        encode: Encode,
        size_of: Callable[[Example], int],
        size: float,
        skip: bool,
        threads: int = 1,
    ) -> Iterator[Block]:
        """A block ends once its examples reach `size` bytes."""
        block, filled = Block(first), 0
        for item, result, warnings in _encoded(
            enumerate(self._items, self._count), encode, threads
        ):
            if isinstance(result, Example):
                block.examples.append(result)
                filled += size_of(result)
            else:
                block.reject(item, result)
                filled += len(repr(item.value))
                if not skip:
                    block.check_none_rejected()
            tally.add(block.warnings, item, warnings)
            self._note(item)
            block.checkpoint = self.checkpoint()
            if filled >= size or len(block.examples) + len(block.rejects) >= _MAX_ITEMS:
                yield block
                block, filled = Block(block.number + 1), 0
        if block.checkpoint:
            yield block

    def _note(self, item: Item) -> None:
        self._count, self.offset = self._count + 1, item.offset
        self._digest.update(ascii(item.value).encode() + b"\n")


def _encoded(items: Iterator[tuple[int, Item]], encode: Encode, threads: int) -> Iterator[_Encoded]:
    """In order. Threads help where a server renders the conversations."""

    def one(number: int, item: Item) -> _Encoded:
        warnings = dict(item.warnings)
        try:
            return item, encode(item, number, warnings), warnings
        except BadRecord as error:
            return item, error, item.warnings

    if threads == 1:
        yield from itertools.starmap(one, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: collections.deque[Future[_Encoded]] = collections.deque()
        for number, item in items:
            pending.append(pool.submit(one, number, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)
