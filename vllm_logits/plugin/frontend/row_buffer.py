"""Collects the rows of one part of one request, as they arrive in the front end."""

from typing import Any

import numpy as np
import torch

from vllm_logits.arrays import AGGREGATES, Aggregation
from vllm_logits.compute.results import as_rows
from vllm_logits.logits import Logits, describe, position_fields
from vllm_logits.memory import may_share
from vllm_logits.plugin.ipc.carrier import Packet, Slice
from vllm_logits.protocol.wire import RawArray, RawRows
from vllm_logits.request.columns import Column, HeadShape, columns, row_bytes
from vllm_logits.request.spec import Part

_EMPTY = memoryview(b"")
_LARGE_BYTES = 1 << 20
_FIRST_BYTES = 32 << 10  # Generated rows start with this much room, so small results seldom move.


class RowBuffer:
    """Holds rows `first` to `end`. Each array is one block, so reading never concatenates.

    An array is copied out of its packet, unless it arrives whole and is about half of the packet
    or more. So a small result never keeps a large packet alive. `put` runs for every generated
    token, so it works on memoryviews, which slice several times faster than numpy's arrays.
    """

    def __init__(self, part: Part, is_streamed: bool) -> None:
        """`is_streamed` says that rows will be taken as they arrive, and need no spare room."""
        self.first = self.end = 0
        self.is_generated = part.source != "prompt"
        self._view, self._is_streamed = part.view, is_streamed
        self._head_id: str | None = None
        self._arrays: dict[str, memoryview] = {}
        self._capacity = 0
        self._set_head(part.head)

    @property
    def complete(self) -> bool:
        return self.end == self._view.num_rows

    def put(self, packet: Packet, slice_: Slice) -> None:
        header, offsets, count, repeated = packet.header, slice_.offsets, slice_.count, 0
        # A preempted prefill starts again, and sends rows that are already here.
        if slice_.first is not None:
            if (repeated := self.end - slice_.first) < 0:
                raise LookupError(f"the engine skipped prompt rows {self.end} to {slice_.first}")
            count -= repeated
        if count <= 0:
            return
        if header.head != self._head:
            if self.end:
                raise ValueError(f"its rows changed from {self._head} to {header.head}")
            self._set_head(header.head)
        if self._view.wanted.hidden:
            self._head_id = header.head_id

        data, held = packet.data, self.end - self.first
        for name, running in self._aggregates:
            size = (count if self.is_generated else 1) * running.column.row_bytes
            running.add(_cut(packet, name, offsets[name], size), self.is_generated)
        if not held and (count == self._view.num_rows or self._is_streamed):
            self._arrays = {
                name: _keep(
                    _cut(packet, name, offsets[name] + repeated * size, count * size), packet
                )
                for name, size in self._sizes
            }
            self._capacity = count
        else:
            if (stop := held + count) > self._capacity:
                self._grow(stop)
            arrays = self._arrays
            for name, size in self._sizes:
                begin = offsets[name] + repeated * size
                try:
                    arrays[name][held * size : stop * size] = data[begin : begin + count * size]
                except ValueError:
                    raise _cut_short(name) from None
        self.end += count

    def ends_with(self, token_ids: list[int]) -> bool:
        """Returns whether the newest rows have these tokens as their targets."""
        if (held := self.end - self.first) < len(token_ids):
            return False
        targets = self._arrays["target_ids"].cast("q")
        return targets[held - len(token_ids) : held].tolist() == token_ids

    def read(self, count: int | None = None) -> Logits:
        """Returns the first `count` rows held, or all. Rows that come later never change them."""
        view, held = self._view, self.end - self.first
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
        view, held = self._view, self.end - self.first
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
        taken, held = self.read(count), self.end - self.first
        count = held if count is None else min(count, held)
        self.first, self._capacity = self.first + count, held - count
        for _, running in self._aggregates:
            running.clear()
        self._arrays = {
            name: _copy(self._arrays[name][count * size : held * size])
            for name, size in self._sizes
            if self._capacity
        }
        return taken

    def _set_head(self, head: HeadShape) -> None:
        """Sets the arrays' types. The LM head may give other types than its configuration says."""
        self._head, self._columns = head, columns(self._view.wanted, head)
        self._sizes: list[tuple[str, int]] = []  # This has the bytes in a row of each array.
        self._aggregates: list[tuple[str, _RunningAggregate]] = []
        for name, size in row_bytes(self._view.wanted, head).items():
            if how := AGGREGATES.get(name):
                self._aggregates.append((name, _RunningAggregate(self._columns[name], how)))
            else:
                self._sizes.append((name, size))

    def _grow(self, rows: int) -> None:
        """Makes room for `rows` rows. A whole prompt is allocated at once; other buffers double."""
        most, held = self._view.num_rows - self.first, self.end - self.first
        if self.is_generated or self._is_streamed:
            least = _FIRST_BYTES // sum(size for _, size in self._sizes)
            most = min(most, max(least, 2 * self._capacity))
        self._capacity = max(rows, most)
        for name, size in self._sizes:
            grown = np.empty(self._capacity * size, np.uint8).data
            if held:
                grown[: held * size] = self._arrays[name][: held * size]
            self._arrays[name] = grown


class _RunningAggregate:
    """Keeps the newest generated rows out of the total, since a stop string may cut some off."""

    def __init__(self, column: Column, how: Aggregation) -> None:
        self.column, self._how = column, how
        self.clear()

    def clear(self) -> None:
        self._total: torch.Tensor | None = None
        self._newest: torch.Tensor | None = None

    def add(self, raw: memoryview, may_be_cut: bool) -> None:
        self._total, self._newest = self._with(self._newest), as_rows(_copy(raw), self.column)
        if not may_be_cut:
            self._total, self._newest = self._with(self._newest), None

    def read(self, cut: int) -> torch.Tensor:
        """Returns the aggregate of all but the last `cut` rows."""
        newest = None if self._newest is None else self._newest[: max(0, len(self._newest) - cut)]
        if (total := self._with(newest)) is None:
            return torch.full(self.column.shape, self._how.identity, dtype=self.column.dtype)
        return total

    def _with(self, rows: torch.Tensor | None) -> torch.Tensor | None:
        if rows is None or not len(rows):
            return self._total
        reduced = self._how.reduce(rows, 0)
        return reduced if self._total is None else self._how.merge(reduced, self._total)


def _cut(packet: Packet, name: str, begin: int, size: int) -> memoryview:
    if len(raw := packet.data[begin : begin + size]) < size:
        raise _cut_short(name)
    return raw


def _cut_short(name: str) -> ValueError:
    return ValueError(f"the packet that holds its {name} is cut short")


def _keep(raw: memoryview, packet: Packet) -> memoryview:
    """Shares the packet's memory for a large array, unless that is read-only. Otherwise copies."""
    stays = len(raw) >= _LARGE_BYTES and may_share(len(raw), len(packet.buffer))
    return raw if stays and not raw.readonly else _copy(raw)


def _copy(raw: memoryview) -> memoryview:
    """Copies bytes. numpy uses huge pages for large arrays, but bytearray has less overhead."""
    return np.array(raw).data if len(raw) >= _LARGE_BYTES else memoryview(bytearray(raw))
