"""Cuts a corpus into blocks of consecutive items, each of which becomes one shard."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from vllm_logits.dump.examples import BadRecord, Encoder, Example
from vllm_logits.dump.formats import InputError, Item
from vllm_logits.request.columns import Column, HeadShape, row_bytes
from vllm_logits.request.spec import ViewSpec
from vllm_logits.store import StoreError

_MAX_ITEMS = 1 << 14  # bounds a shard's header, and the rejects that wait for it


@dataclass
class Block:
    """`read` counts the corpus's items up to this block's end, and has their checksum."""

    number: int
    examples: list[Example] = field(default_factory=list)
    rejects: list[dict[str, Any]] = field(default_factory=list)
    read: dict[str, Any] = field(default_factory=dict)


class Cutter:
    """Carries on after the items that `read` counts, once it has seen that they are the same."""

    def __init__(self, items: Iterable[Item], read: dict[str, Any]) -> None:
        self._items, self._digest = iter(items), hashlib.sha256()
        self._count, self.offset = 0, 0
        for item in itertools.islice(self._items, read.get("items", 0)):
            self._note(item)
        if read and self._read() != read:
            raise StoreError(
                f"The input's first {read['items']:,} records, which the store already holds, "
                "have changed. Restore them, or dump into a new folder."
            )

    def blocks(
        self, first: int, encoder: Encoder, row: Column, hidden: Column, size: float, skip: bool
    ) -> Iterator[Block]:
        """A block ends once its rows reach `size` bytes. `row` and `hidden` give their width."""
        wanted = ViewSpec.of(encoder.view, range(0), encoder.vocab_size).wanted
        sizes = dict(row_bytes(wanted, HeadShape(hidden, row)))
        record_bytes, each_row = sizes.pop("pooled", 0), sum(sizes.values())
        block, filled = Block(first), 0
        for item in self._items:
            try:
                block.examples.append(example := encoder(item, self._count))
                filled += (example.stop - example.start) * each_row + record_bytes
                filled += example.token_ids.nbytes
            except BadRecord as error:
                if not skip:
                    raise InputError(
                        f"{item.file}, line {item.line}: {error}. "
                        "Or give --on-error skip to set such records aside."
                    ) from None
                place = {"file": item.file, "line": item.line}
                block.rejects.append(place | {"cause": str(error), "record": item.value})
                filled += len(repr(item.value))
            self._note(item)
            block.read = self._read()
            if filled >= size or len(block.examples) + len(block.rejects) >= _MAX_ITEMS:
                yield block
                block, filled = Block(block.number + 1), 0
        if block.read:
            yield block

    def _note(self, item: Item) -> None:
        self._count, self.offset = self._count + 1, item.offset
        self._digest.update(ascii(item.value).encode() + b"\n")

    def _read(self) -> dict[str, Any]:
        return {"items": self._count, "sha256": self._digest.hexdigest()}
