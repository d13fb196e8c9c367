"""Allocates device memory and uploads arrays, which a CPU and a GPU do differently."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_logits.compute import pages
from vllm_logits.compute.staging import Staging

_ALIGNMENT = 64
_FRESH_BYTES = 32 << 20  # malloc gives a smaller buffer pages that it has used before.


class Workspace:
    """Provides the memory for large temporaries.

    A GPU's allocator reuses its memory. On a CPU each large tensor gets fresh pages, and faulting
    those in takes about as long as the head's product, so a buffer is kept for each use.

    Attributes:
        staging: If it is given, results reach the host asynchronously, through this ring buffer.
        new_large_buffer: Allocates a large buffer for results that a CPU computes.
    """

    def __init__(self, staging: Staging | None = None) -> None:
        self.staging = staging
        self.buffers: dict[str, NDArray[np.uint8]] = {}
        self.new_large_buffer: Callable[[int], NDArray[np.uint8]] = host_buffer

    def result_buffer(self, size: int) -> NDArray[np.uint8]:
        """Returns new memory on the host. A GPU's step does not wait for its pages to fault in."""
        if size < _FRESH_BYTES or self.staging is not None:
            return host_buffer(size)
        pages.populate(buffer := self.new_large_buffer(size))
        return buffer

    def empty(
        self, use: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """Returns an uninitialised tensor, whose memory the next call for this `use` may reuse."""
        if device.type != "cpu" or not (size := math.prod(shape) * dtype.itemsize):
            return torch.empty(shape, dtype=dtype, device=device)
        if len(self.buffers.get(use, ())) < size:
            self.buffers[use] = np.empty(size, np.uint8)  # Unlike torch, numpy uses huge pages.
        return torch.from_numpy(self.buffers[use][:size]).view(dtype).view(shape)


def host_buffer(size: int) -> NDArray[np.uint8]:
    return np.empty(size, np.uint8)


def upload(arrays: dict[str, NDArray[Any]], device: torch.device) -> dict[str, torch.Tensor]:
    """Returns these 1-D arrays as tensors on the device, with a single asynchronous copy."""
    places, end = {}, 0
    for name, array in arrays.items():
        places[name] = slice(end, end + array.nbytes)
        end += aligned(array.nbytes)
    is_cuda = device.type == "cuda"  # CUDA copies asynchronously only from pinned memory.
    buffer = (host := torch.empty(end, dtype=torch.uint8, pin_memory=is_cuda)).numpy()
    for name, array in arrays.items():
        buffer[places[name]].view(array.dtype)[:] = array
    whole = host.to(device, non_blocking=is_cuda)
    return {name: whole[places[name]].view(_DTYPES[a.dtype]) for name, a in arrays.items()}


def aligned(size: Any) -> Any:
    """Rounds a size in bytes, or an array of sizes, up to a whole cache line."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT


_DTYPES = {np.dtype(name): getattr(torch, name) for name in ("int32", "int64", "float32", "bool")}
