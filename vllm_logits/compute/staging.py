"""Brings results from a GPU to the host, through a fixed ring of pinned memory.

Only a copy into pinned memory can be queued. But torch rounds such buffers up to a power of two and
keeps them, so results live in ordinary memory, and each byte only passes through the ring.
"""

import collections
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

_PIECES, _ALIGNMENT = 8, 64
# One thread that fills fresh pages is several times slower than the GPU's copy.
_THREADS, _BYTES_FOR_THREADS = 8, 8 << 20


class CopyStream:
    """A CUDA stream beside the one that computes."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def pinned(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def copy(self, source: torch.Tensor, into: torch.Tensor) -> Any:
        """Queues it behind all that has been computed so far. Returns the event of its end."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        source.record_stream(self._stream)  # or the allocator could hand its memory out too soon
        with torch.cuda.stream(self._stream):
            into.copy_(source, non_blocking=True)
        return self._stream.record_event(torch.cuda.Event(blocking=True))


class _Transfer(NamedTuple):
    """`end` counts all the bytes that have been given a place in the ring, this one's included."""

    end: int
    event: Any
    staged: NDArray[np.uint8]
    destination: NDArray[np.uint8]


class Staging:
    """A step's thread sends, and another may land. Transfers land in the order in which they left.

    Attributes:
        sent: Give it to `land`, to wait for all that has been sent so far.
    """

    def __init__(self, stream: CopyStream, size: int) -> None:
        self.sent = self._landed = 0
        self._stream, self._size = stream, size
        self._pending: collections.deque[_Transfer] = collections.deque()
        self._lock, self._threads = threading.Lock(), ThreadPoolExecutor(_THREADS)

    def send(self, source: torch.Tensor, destination: NDArray[np.uint8]) -> None:
        """Waits only if the ring is full. The caller may write over `source` at once."""
        raw, done = source.contiguous().view(-1).view(torch.uint8), 0
        ring, staged = self._ring
        while done < len(raw):
            at = self.sent % self._size
            size = min(len(raw) - done, self._size - at, self._size // _PIECES)
            end = self.sent + size + -size % _ALIGNMENT
            self.land(end - self._size)
            there, own = slice(at, at + size), slice(done, done + size)
            # The copy to the host runs later, by when a head may have reused its buffer.
            event = self._stream.copy(raw[own].clone(), ring[there])
            self._pending.append(_Transfer(end, event, staged[there], destination[own]))
            self.sent, done = end, done + size

    def land(self, until: int) -> None:
        while self._landed < until:
            with self._lock:
                if self._landed < until:
                    transfer = self._pending.popleft()
                    transfer.event.synchronize()
                    self._move(transfer.staged, transfer.destination)
                    self._landed = transfer.end

    def _move(self, staged: NDArray[np.uint8], destination: NDArray[np.uint8]) -> None:
        if len(staged) < _BYTES_FOR_THREADS:
            destination[:] = staged
        else:
            parts = (np.array_split(each, _THREADS) for each in (destination, staged))
            list(self._threads.map(np.copyto, *parts))

    @functools.cached_property
    def _ring(self) -> tuple[torch.Tensor, NDArray[np.uint8]]:
        return (ring := self._stream.pinned(self._size)), ring.numpy()
