"""On a CPU, has the head write its product into memory of our choice.

Left alone, each chunk gets fresh pages from the system, and faulting those in takes about as long
as the product. A GPU's allocator already reuses its memory.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from vllm_logits.views import Column

Place = Callable[[int, Column], torch.Tensor]  # gives the memory for so many such rows

_COLUMNS_A_THREAD = 256  # a tile of the weight and of the result stays in the core's cache


class Scratch:
    """A buffer for each use, kept from step to step. numpy's, since that asks for huge pages."""

    def __init__(self) -> None:
        self.buffers: dict[str, np.ndarray[Any, Any]] = {}

    def __call__(self, use: str, rows: int, row: Column) -> torch.Tensor:
        if len(self.buffers.get(use, ())) < (size := rows * row.row_bytes):
            self.buffers[use] = np.empty(size, np.uint8)
        return torch.from_numpy(self.buffers[use][:size]).view(row.dtype).view(rows, *row.shape)


class Redirected(TorchFunctionMode):
    """Sends the first linear layer as wide as the vocabulary to `place`. The rest is unchanged."""

    def __init__(self, vocab_size: int, place: Place) -> None:
        super().__init__()
        self._vocab_size = vocab_size
        self._place: Place | None = place

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.linear and self._place and not kwargs:
            x, weight, bias = args[0], args[1], args[2] if args[2:] else None
            plain = x.ndim == 2 and x.dtype == weight.dtype and not types
            if plain and len(weight) >= self._vocab_size:
                place, self._place = self._place, None
                return multiply(x, weight, bias, place(len(x), Column(x.dtype, (len(weight),))))
        return func(*args, **kwargs or {})


def multiply(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
) -> torch.Tensor:
    """`linear(x, weight, bias)`, into `out`."""
    tiled = x.is_cpu and x.dtype == torch.float32  # other kernels would copy a strided tile
    width = _COLUMNS_A_THREAD * torch.get_num_threads() if tiled else len(weight)
    for i, (rows, tile) in enumerate(zip(weight.split(width), out.split(width, 1), strict=True)):
        if bias is None:
            torch.mm(x, rows.T, out=tile)
        else:
            torch.addmm(bias[i * width : (i + 1) * width], x, rows.T, out=tile)
    return out
