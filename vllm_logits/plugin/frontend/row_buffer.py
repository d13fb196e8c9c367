"""Collects the rows of one part of one request, as they arrive in the front end."""

import functools
from typing import Any

import numpy as np
import torch

from vllm_logits.arrays import AGGREGATES, Wanted
from vllm_logits.compute.results import as_rows
from vllm_logits.logits import Logits, describe, position_fields
from vllm_logits.memory import may_share
from vllm_logits.plugin.frontend.running_aggregate import RunningAggregate
from vllm_logits.plugin.ipc.packet import Block, Sizes, Slice
from vllm_logits.protocol.wire import RawArray, RawRows
from vllm_logits.request.columns import HeadShape, columns, row_bytes
from vllm_logits.request.spec import Part

_EMPTY = memoryview(b"")
_LARGE_BYTES = 1 << 20
# Generated rows of up to this size wait as records, until there are this many bytes of them.
_MOST_RECORD_BYTES, _MOST_WAITING_BYTES = 4 << 10, 256 << 10


class RowBuffer:
    """Holds rows `first` to `end`. Each array is one piece of memory, so reading never joins any.

    An array is copied out of its packet, unless it arrives whole and is about half of the packet
    or more. So a small result never keeps a large packet alive.

    Copying each array for each token would be slow. So if narrow generated rows are read only at
    the end, they first wait as the records of `Block.records`, which take one copy for each token.
    """

    def __init__(self, part: Part, is_streamed: bool, is_read_once: bool) -> None:
        """`is_streamed` says that rows will be taken as they arrive, and need no spare room."""
        self.first = self.end = 0
        self.is_generated = part.source != "prompt"
        self._view, self._is_streamed, self._is_read_once = part.view, is_streamed, is_read_once
        self._head_id: str | None = None
        self._arrays: dict[str, memoryview] = {}
        self._held = self._capacity = 0  # These count the rows of `_arrays`.
        self._waiting = bytearray()
        self._set_head(part.head)

    @property
    def complete(self) -> bool:
        return self.end == self._view.num_rows

    def add_prompt_rows(self, slice_: Slice, first: int) -> None:
        block, index, row, count = slice_
        # A preempted prefill starts again, and sends rows that are already here.
        if (repeated := self.end - first) < 0:
            raise LookupError(f"the engine skipped prompt rows {self.end} to {first}")
        if repeated < count:
            self._check_head(block)
            for name, running in self._aggregates:  # The worker has reduced these to one row.
                running.add(_copy(block.cut(name, index, 1, running.column.row_bytes)), False)
            self._add(block, row + repeated, count - repeated)

    def add_generated_rows(self, slice_: Slice, token_ids: list[int]) -> None:
        """Adds a row for each token. Any further rows are those of rejected draft tokens."""
        block, _, row, offered = slice_
        stop = row + (count := len(token_ids))
        if count > offered or block.target_ids[row:stop] != token_ids:
            raise LookupError("the engine sent rows that belong to other tokens")
        self._check_head(block)
        if size := self._record_bytes:
            self._waiting += block.records(self._sizes)[row * size : stop * size]
            self.end += count
            if len(self._waiting) > _MOST_WAITING_BYTES:
                self._unpack_records()
            return
        for name, running in self._aggregates:
            running.add(_copy(block.cut(name, row, count, running.column.row_bytes)), True)
        self._add(block, row, count)

    def read(self, count: int | None = None) -> Logits:
        """Returns the first `count` rows held, or all. Rows that come later never change them."""
        self._unpack_records()
        view, held = self._view, self._held
        count = held if count is None else min(count, held)
        fields: dict[str, Any] = {
            name: as_rows(self._arrays.get(name, _EMPTY)[: count * size], self._columns[name])
            for name, size in self._sizes
        }
        for name, running in self._aggregates:
            fields[name] = running.read(held - count)
        if view.positions:
            positions = view.positions_of(self.first, self.first + count).copy()
            fields |= position_fields(torch.from_numpy(positions), view.start)
        else:
            fields["start"] = view.start + self.first
        return Logits(
            vocab_size=self._head.vocab_size,
            temperature=view.temperature,
            head_id=self._head_id,
            **fields,
        )

    def read_raw(self, count: int | None = None) -> Logits | RawRows:
        """Returns what `read` does, for rows that are only forwarded. It avoids making tensors."""
        self._unpack_records()
        view, held = self._view, self._held
        if self._aggregates or view.positions or not held:
            return self.read(count)
        count, arrays = held if count is None else min(count, held), {}
        for name, size in self._sizes:
            dtype, shape = self._columns[name]
            arrays[name] = RawArray(dtype, [count, *shape], self._arrays[name][: count * size])
        fields = (view.start + self.first, self._head.vocab_size, view.temperature, self._head_id)
        return RawRows(describe(*fields), arrays)

    def take(self, count: int | None = None) -> Logits:
        """Returns what `read` does, and removes those rows from the buffer."""
        taken, held = self.read(count), self._held
        count = held if count is None else min(count, held)
        self.first += count
        self._held = self._capacity = held - count
        for _, running in self._aggregates:
            running.clear()
        self._arrays = {
            name: _copy(self._arrays[name][count * size : held * size])
            for name, size in self._sizes
            if self._capacity
        }
        return taken

    def _check_head(self, block: Block) -> None:
        if block.head != self._head:
            if self.end:
                raise ValueError(f"its rows changed from {self._head} to {block.head}")
            self._set_head(block.head)
        if self._view.wanted.hidden:
            self._head_id = block.head_id

    def _set_head(self, head: HeadShape) -> None:
        """Sets the arrays' types. The LM head may give other types than its configuration says."""
        self._head, self._columns = head, columns(self._view.wanted, head)
        self._sizes, size = _sizes_by_row(self._view.wanted, head)
        self._aggregates = [
            (name, RunningAggregate(self._columns[name], how))
            for name, how in AGGREGATES.items()
            if name in self._columns
        ]
        may_wait = self._is_read_once and size <= _MOST_RECORD_BYTES and not self._aggregates
        self._record_bytes = size if may_wait else 0

    def _add(self, block: Block, row: int, count: int) -> None:
        arrays = {name: block.cut(name, row, count, size) for name, size in self._sizes}
        if not self._held and (count == self._view.num_rows or self._is_streamed):
            self._arrays = {name: _keep(raw, block.packet_bytes) for name, raw in arrays.items()}
            self._held = self._capacity = count
        else:
            self._append(arrays, count)
        self.end += count

    def _unpack_records(self) -> None:
        """Moves the waiting records into the arrays."""
        if not self._waiting:
            return
        records = np.frombuffer(self._waiting, np.uint8).reshape(-1, self._record_bytes)
        arrays, end = {}, 0
        for name, size in self._sizes:
            arrays[name] = records[:, end : (end := end + size)].flatten().data
        if self._held:
            self._append(arrays, len(records))
        else:
            self._arrays, self._held, self._capacity = arrays, len(records), len(records)
        self._waiting = bytearray()

    def _append(self, arrays: dict[str, memoryview], count: int) -> None:
        held, stop = self._held, self._held + count
        if stop > self._capacity:
            self._grow(stop)
        for name, size in self._sizes:
            self._arrays[name][held * size : stop * size] = arrays[name]
        self._held = stop

    def _grow(self, rows: int) -> None:
        """Makes room for `rows` rows. A whole prompt is allocated at once; other buffers double."""
        most, held = self._view.num_rows - self.first, self._held
        if self.is_generated or self._is_streamed:
            most = min(most, 2 * self._capacity)
        self._capacity = max(rows, most)
        for name, size in self._sizes:
            grown = np.empty(self._capacity * size, np.uint8).data
            if held:
                grown[: held * size] = self._arrays[name][: held * size]
            self._arrays[name] = grown


@functools.lru_cache(maxsize=4096)
def _sizes_by_row(wanted: Wanted, head: HeadShape) -> tuple[Sizes, int]:
    """Returns the bytes in a row of each array that is not an aggregate, and their sum."""
    sizes = {name: x for name, x in row_bytes(wanted, head).items() if name not in AGGREGATES}
    return tuple(sizes.items()), sum(sizes.values())


def _keep(raw: memoryview, packet_bytes: int) -> memoryview:
    """Shares the packet's memory for a large array, unless that is read-only. Otherwise copies."""
    stays = len(raw) >= _LARGE_BYTES and may_share(len(raw), packet_bytes)
    return raw if stays and not raw.readonly else _copy(raw)


def _copy(raw: memoryview) -> memoryview:
    """Copies bytes. numpy uses huge pages for large arrays, but bytearray has less overhead."""
    return np.array(raw).data if len(raw) >= _LARGE_BYTES else memoryview(bytearray(raw))
