"""Memory on the device, and copies to it. This is where a CPU and a GPU differ."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_logits.compute.staging import Staging

_ALIGNMENT = 64


class Workspace:
    """Memory for large temporaries.

    A GPU's allocator reuses its memory. On a CPU each large tensor gets fresh pages, and faulting
    those in takes about as long as the head's product, so a buffer is kept for each use.

    Attributes:
        staging: If given, results are only on their way to the host until it has landed them.
    """

    def __init__(self, staging: Staging | None = None) -> None:
        self.staging = staging
        self.buffers: dict[str, NDArray[np.uint8]] = {}

    def empty(
        self, use: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """The next call for the same `use` may hand out the same memory."""
        if device.type != "cpu" or not (size := math.prod(shape) * dtype.itemsize):
            return torch.empty(shape, dtype=dtype, device=device)
        if len(self.buffers.get(use, ())) < size:
            self.buffers[use] = np.empty(size, np.uint8)  # numpy asks for huge pages
        return torch.from_numpy(self.buffers[use][:size]).view(dtype).view(shape)


def host_buffer(size: int) -> NDArray[np.uint8]:
    return np.empty(size, np.uint8)


def upload(arrays: dict[str, NDArray[Any]], device: torch.device) -> dict[str, torch.Tensor]:
    """Queues one copy for all of these flat arrays."""
    places, end = {}, 0
    for name, array in arrays.items():
        places[name] = slice(end, end + array.nbytes)
        end += aligned(array.nbytes)
    is_cuda = device.type == "cuda"  # which copies from pinned memory without waiting
    buffer = (host := torch.empty(end, dtype=torch.uint8, pin_memory=is_cuda)).numpy()
    for name, array in arrays.items():
        buffer[places[name]].view(array.dtype)[:] = array
    whole = host.to(device, non_blocking=is_cuda)
    return {name: whole[places[name]].view(_DTYPES[a.dtype]) for name, a in arrays.items()}


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


_DTYPES = {np.dtype(name): getattr(torch, name) for name in ("int32", "int64", "float32", "bool")}
