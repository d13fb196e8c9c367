"""Copies results from a GPU to the host, through a fixed ring buffer of pinned memory.

Only a copy into pinned memory is asynchronous. But torch rounds pinned buffers up to a power of two
and never frees them, so results live in ordinary memory and only pass through the ring.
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
# Large copies out of the ring use threads, since one thread cannot keep up with the GPU's copy.
_THREADS, _BYTES_FOR_THREADS = 8, 8 << 20


class CopyStream:
    """A CUDA stream for copies to the host, separate from the stream that computes."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def pinned(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def copy(self, source: torch.Tensor, into: torch.Tensor) -> Any:
        """Queues the copy after all computation so far. Returns an event that marks its end."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        source.record_stream(self._stream)  # Otherwise the allocator could reuse it too soon.
        with torch.cuda.stream(self._stream):
            into.copy_(source, non_blocking=True)
        return self._stream.record_event(torch.cuda.Event(blocking=True))


class _Transfer(NamedTuple):
    """A copy in flight. `end` counts all the bytes that have entered the ring, including these."""

    end: int
    event: Any
    staged: NDArray[np.uint8]
    destination: NDArray[np.uint8]


class Staging:
    """The ring buffer. `send` starts a transfer, and any thread may complete transfers, in order.

    Attributes:
        sent: The bytes that have been sent so far. Waiting for this count completes all of them.
    """

    def __init__(self, stream: CopyStream, size: int) -> None:
        self.sent = self._completed = 0
        self._stream, self._size = stream, size
        self._pending: collections.deque[_Transfer] = collections.deque()
        self._lock, self._threads = threading.Lock(), ThreadPoolExecutor(_THREADS)

    def send(self, source: torch.Tensor, destination: NDArray[np.uint8]) -> None:
        """Starts a transfer, and waits only if the ring is full. `source` can be reused at once."""
        raw, done = source.contiguous().view(-1).view(torch.uint8), 0
        ring, staged = self._ring
        while done < len(raw):
            at = self.sent % self._size
            size = min(len(raw) - done, self._size - at, self._size // _PIECES)
            end = self.sent + size + -size % _ALIGNMENT
            self.wait_until(end - self._size)
            there, own = slice(at, at + size), slice(done, done + size)
            # Clone it, since the LM head may reuse its buffer before the copy to the host runs.
            event = self._stream.copy(raw[own].clone(), ring[there])
            self._pending.append(_Transfer(end, event, staged[there], destination[own]))
            self.sent, done = end, done + size

    def wait_until(self, until: int) -> None:
        while self._completed < until:
            with self._lock:
                if self._completed < until:
                    transfer = self._pending.popleft()
                    transfer.event.synchronize()
                    self._move(transfer.staged, transfer.destination)
                    self._completed = transfer.end

    def _move(self, staged: NDArray[np.uint8], destination: NDArray[np.uint8]) -> None:
        if len(staged) < _BYTES_FOR_THREADS:
            destination[:] = staged
        else:
            parts = (np.array_split(each, _THREADS) for each in (destination, staged))
            list(self._threads.map(np.copyto, *parts))

    @functools.cached_property
    def _ring(self) -> tuple[torch.Tensor, NDArray[np.uint8]]:
        return (ring := self._stream.pinned(self._size)), ring.numpy()
