"""Collects the rows of one part of one request, as they arrive in the front end."""

from typing import Any

import numpy as np
import torch

from vllm_logits.arrays import AGGREGATES
from vllm_logits.compute.results import Bytes, as_rows
from vllm_logits.logits import Logits, describe, position_fields
from vllm_logits.memory import may_share
from vllm_logits.plugin.frontend.running_aggregate import RunningAggregate
from vllm_logits.plugin.ipc.packet import Block
from vllm_logits.protocol.wire import RawArray, RawRows
from vllm_logits.request.columns import HeadShape, columns, row_bytes
from vllm_logits.request.spec import Part

_LARGE_BYTES = 1 << 20


class RowBuffer:
    """Holds rows `first` to `end`. Each array is one piece of memory, so reading never joins any.

    An array is copied out of its packet, unless it arrives whole and is about half of the packet
    or more. So a small result never keeps a large packet alive.
    """

    def __init__(self, part: Part, is_streamed: bool) -> None:
        """`is_streamed` says that rows will be taken as they arrive, and need no spare room."""
        self.first = self.end = self._capacity = 0
        self.is_generated = part.source != "prompt"
        self._view, self._is_streamed = part.view, is_streamed
        # These are fields of the result. Its `head_id` and `norm_id` come with the rows.
        self._of_states: dict[str, Any] = {"layers": list(part.view.layers) or None}
        self._of_states["lens"] = part.view.lens
        self._arrays: dict[str, Bytes] = {}
        self._set_head(part.head)

    @property
    def complete(self) -> bool:
        return self.end == self._view.num_rows

    def add_prompt_rows(self, block: Block, index: int, row: int, first: int) -> None:
        """Adds the block's segment `index`, which begins at its `row` and at our row `first`."""
        # A preempted prefill starts again, and sends rows that are already here.
        if (repeated := self.end - first) < 0:
            raise LookupError(f"the engine skipped prompt rows {self.end} to {first}")
        if (count := block.counts[index] - repeated) > 0:
            self._add(block, row + repeated, count)
            for name, running in self._aggregates.items():  # The worker has reduced these to a row.
                running.add(_copy(block.cut(name, index, 1)), may_be_cut=False)

    def add_generated_rows(self, block: Block, row: int, count: int) -> None:
        self._add(block, row, count)
        for name, running in self._aggregates.items():
            running.add(_copy(block.cut(name, row, count)), may_be_cut=True)

    def begins_with(self, token_ids: list[int]) -> bool:
        """Returns whether the first rows held have these tokens as their targets."""
        targets = self._rows_of("target_ids", min(len(token_ids), self.end - self.first))
        return memoryview(targets).cast("q").tolist() == token_ids

    def read(self, count: int | None = None) -> Logits:
        """Returns the first `count` rows held, or all. Rows that come later never change them."""
        view, held = self._view, self.end - self.first
        count = held if count is None else min(count, held)
        fields: dict[str, Any] = {
            name: as_rows(self._rows_of(name, count), self._columns[name]) for name in self._sizes
        }
        for name, running in self._aggregates.items():
            fields[name] = running.read(held - count)
        if view.positions:
            positions = view.positions_of(self.first, self.first + count).copy()
            fields |= position_fields(torch.from_numpy(positions), view.start)
        else:
            fields["start"] = view.start + self.first
        return Logits(
            vocab_size=self._head.vocab_size,
            temperature=view.temperature,
            **self._of_states,
            **fields,
        )

    def read_raw(self, count: int | None = None) -> Logits | RawRows:
        """Returns what `read` does, for rows that are only forwarded. It avoids making tensors."""
        view, held = self._view, self.end - self.first
        if self._aggregates or view.positions or not held:
            return self.read(count)
        count, arrays = held if count is None else min(count, held), {}
        for name, (dtype, shape) in self._columns.items():
            arrays[name] = RawArray(dtype, (count, *shape), self._rows_of(name, count))
        fields = view.start + self.first, self._head.vocab_size, view.temperature
        return RawRows(describe(*fields, **self._of_states), arrays)

    def take(self, count: int | None = None) -> Logits:
        """Returns what `read` does, and removes those rows from the buffer."""
        taken, held = self.read(count), self.end - self.first
        count = held if count is None else min(count, held)
        self.first, self._capacity = self.first + count, held - count
        for running in self._aggregates.values():
            running.clear()
        self._arrays = {
            name: _copy(memoryview(self._arrays[name])[count * size : held * size])
            for name, size in self._sizes.items()
            if self._capacity
        }
        return taken

    def _rows_of(self, name: str, count: int) -> Bytes:
        if not count:
            return bytearray()
        array = self._arrays[name]
        return array if count == self._capacity else memoryview(array)[: count * self._sizes[name]]

    def _set_head(self, head: HeadShape) -> None:
        """Sets the arrays' types. The LM head may give other types than its configuration says."""
        self._head, self._columns = head, columns(self._view.wanted, head)
        self._sizes = row_bytes(self._view.wanted, head)
        self._aggregates: dict[str, RunningAggregate] = {}
        for name, how in AGGREGATES.items():
            if name in self._columns:
                self._aggregates[name] = RunningAggregate(self._columns[name], how)
                self._sizes = {other: size for other, size in self._sizes.items() if other != name}

    def _add(self, block: Block, row: int, count: int) -> None:
        if block.header.head != self._head:
            if self.end:
                raise ValueError(f"its rows changed from {self._head} to {block.header.head}")
            self._set_head(block.header.head)
        if (weights := block.header.weights) is not None and self._view.has_states:
            norm_id = weights.norm if self._view.layers else None
            self._of_states |= {"head_id": weights.head, "norm_id": norm_id}

        held, arrays = self.end - self.first, self._arrays
        # The rest of a prompt is sure to follow, but generated rows may be all that there are.
        is_enough = self.is_generated or self._is_streamed or count == self._view.num_rows
        if is_enough and not held:
            for name, size in self._sizes.items():
                raw = block.arrays[name][row * size : (row + count) * size]
                arrays[name] = _keep(raw, block.buffer_bytes)
            self._capacity = count
        else:
            if held + count > self._capacity:
                self._grow(held + count)
            for name, size in self._sizes.items():
                raw = block.arrays[name][row * size : (row + count) * size]
                arrays[name][held * size : (held + count) * size] = raw
        self.end += count

    def _grow(self, rows: int) -> None:
        """Makes room for `rows` rows. A whole prompt is allocated at once; other buffers double."""
        most, held = self._view.num_rows - self.first, self.end - self.first
        if self.is_generated or self._is_streamed:
            most = min(most, 2 * self._capacity)
        self._capacity = max(rows, most)
        for name, size in self._sizes.items():
            grown = np.empty(self._capacity * size, np.uint8).data
            if held:
                grown[: held * size] = memoryview(self._arrays[name])[: held * size]
            self._arrays[name] = grown


def _keep(raw: memoryview, buffer_bytes: int) -> Bytes:
    """Shares the packet's memory for a large array, unless that is read-only. Otherwise copies."""
    if len(raw) < _LARGE_BYTES:
        return bytearray(raw)
    return raw if may_share(len(raw), buffer_bytes) and not raw.readonly else _copy(raw)


def _copy(raw: memoryview) -> Bytes:
    """Copies bytes. numpy uses huge pages for large arrays, but bytearray has less overhead."""
    return np.array(raw).data if len(raw) >= _LARGE_BYTES else bytearray(raw)
