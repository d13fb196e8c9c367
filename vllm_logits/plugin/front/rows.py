"""The rows of one part of one request, as they arrive in the front process."""

import numpy as np
import torch

from vllm_logits.logits import Logits
from vllm_logits.plugin.packet import Bytes, Packet, Span
from vllm_logits.plugin.spec import PROMPT_PARTS, Spec
from vllm_logits.views import Column

# A large prompt that arrives whole stays in its packet, unless that is scarce pinned memory.
# A smaller one is copied, so that it does not keep its neighbours' rows alive.
_ADOPT_BYTES = 1 << 20


class Rows:
    """Holds positions `first` to `end`, each array in one block, so reading never concatenates."""

    def __init__(self, spec: Spec, part: str) -> None:
        positions = spec.positions(part)
        self.first = self.end = positions.start
        self._stop = positions.stop
        self._size_is_known = part in PROMPT_PARTS and not spec.stream_prompt
        self._temperature = spec.views[part].temperature
        self._vocab_size, self._columns = spec.vocab_size, spec.columns(part)
        self._arrays: dict[str, Bytes] = {}
        self._capacity = 0
        self._head_id: str | None = None
        self._pool = _Pool(pooled) if (pooled := spec.pooled(part)) else None

    @property
    def complete(self) -> bool:
        return self.end == self._stop

    def put(self, packet: Packet, arrays: dict[str, Bytes], span: Span) -> None:
        if self._pool is not None and "pooled" in arrays:
            rows = arrays["pooled"][span.offset : span.offset + span.count]
            self._pool.add(_as_tensor(rows, packet.columns["pooled"]), span.position is None)
            return
        # A preempted prefill starts again, and sends rows that are already here.
        repeated = 0 if span.position is None else self.end - span.position
        if repeated < 0:
            raise LookupError(f"the engine skipped prompt positions {self.end} to {span.position}")
        if (count := span.count - repeated) <= 0:
            return
        if self.end > self.first and packet.head_id != self._head_id:
            raise LookupError("the head's weights changed while its hidden states were collected")
        self._vocab_size, self._columns = packet.vocab_size, packet.columns
        self._head_id = packet.head_id
        new = slice(span.offset + repeated, span.offset + span.count)
        held = self.end - self.first
        if not held and count == self._stop - self.first and _worth_adopting(packet, count):
            self._arrays = {name: array[new] for name, array in arrays.items()}
            self._capacity = count
        else:
            self._reserve(held + count)
            for name, array in arrays.items():
                self._arrays[name][held : held + count] = array[new]
        self.end += count

    def ends_with(self, token_ids: list[int]) -> bool:
        """Whether the newest rows are those of these tokens."""
        held = self.end - self.first
        if held < len(token_ids):
            return False
        newest = self._arrays["target_ids"][held - len(token_ids) : held]
        return bool(newest.view(np.int64)[:, 0].tolist() == token_ids)

    def read(self, count: int | None = None) -> Logits:
        """The first `count` rows held, or all. Later rows never change them."""
        held = slice(self.end - self.first if count is None else count)
        nothing = np.empty(0, np.uint8)
        return Logits(
            start=self.first,
            vocab_size=self._vocab_size,
            temperature=self._temperature,
            head_id=self._head_id,
            pooled=self._pool.read(self.end - self.first - held.stop) if self._pool else None,
            **{
                name: _as_tensor(self._arrays.get(name, nothing)[held], column)
                for name, column in self._columns.items()
            },
        )

    def take(self, count: int | None = None) -> Logits:
        """Like `read`, but lets go of the rows."""
        taken = self.read(count)
        self.first += len(taken)
        if self._pool is not None:
            self._pool.clear()
        self._capacity = self.end - self.first
        rest = slice(len(taken), len(taken) + self._capacity)
        self._arrays = {name: array[rest].copy() for name, array in self._arrays.items()}
        return taken

    def _reserve(self, rows: int) -> None:
        if rows <= self._capacity:
            return
        most = self._stop - self.first
        self._capacity = max(rows, most if self._size_is_known else min(most, 2 * self._capacity))
        held = self.end - self.first
        for name, column in self._columns.items():
            grown = np.empty((self._capacity, column.row_bytes), np.uint8)
            if held:
                grown[:held] = self._arrays[name][:held]
            self._arrays[name] = grown


class _Pool:
    """A running maximum. The newest generated rows wait, since a stop string may cut some off."""

    def __init__(self, column: Column) -> None:
        self._column = column
        self.clear()

    def clear(self) -> None:
        self._peak: torch.Tensor | None = None
        self._newest: torch.Tensor | None = None

    def add(self, rows: torch.Tensor, may_be_cut: bool) -> None:
        self._peak, self._newest = self._with(self._newest), rows.clone()
        if not may_be_cut:
            self._peak, self._newest = self._with(rows), None

    def read(self, cut: int) -> torch.Tensor:
        """Without the last `cut` rows."""
        newest = None if self._newest is None else self._newest[: max(0, len(self._newest) - cut)]
        if (peak := self._with(newest)) is None:
            return torch.full(self._column.shape, -torch.inf, dtype=self._column.dtype)
        return peak

    def _with(self, rows: torch.Tensor | None) -> torch.Tensor | None:
        if rows is None or not len(rows):
            return self._peak
        return rows.amax(0) if self._peak is None else rows.amax(0).maximum(self._peak)


def _as_tensor(raw: Bytes, column: Column) -> torch.Tensor:
    """Shares the bytes, but has a storage of just their size, so it saves like any tensor."""
    if not len(raw):
        return torch.empty((0, *column.shape), dtype=column.dtype)
    return torch.frombuffer(raw, dtype=column.dtype).view(len(raw), *column.shape)


def _worth_adopting(packet: Packet, rows: int) -> bool:
    size = rows * sum(column.row_bytes for column in packet.columns.values())
    return size >= _ADOPT_BYTES and packet.buffer.flags.writeable and not packet.is_pinned
