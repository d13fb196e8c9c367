"""The head as the chunk loop sees it: hidden states in, logits out."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vllm_logits.compute.device import Workspace
from vllm_logits.compute.kernels import native
from vllm_logits.request.columns import Column

# Given the type of a row of logits, returns the part of the result that is to hold them, if any.
OutputBuffer = Callable[[Column], torch.Tensor | None]


class Projection:
    """Calls a model's head, whatever that does besides its product.

    On a CPU the product goes straight into the result, or else into the workspace, so that no
    chunk pays for fresh pages. The logits are then valid only until the next call.
    """

    def __init__(
        self, head: Callable[[torch.Tensor], torch.Tensor], vocab_size: int, workspace: Workspace
    ) -> None:
        self._head, self._vocab_size, self._workspace = head, vocab_size, workspace

    def __call__(
        self, hidden: torch.Tensor, destination: OutputBuffer | None = None
    ) -> torch.Tensor:
        """`[R, H]` to `[R, V]`. The head may write over `hidden`."""
        if not hidden.is_cpu:
            return self._head(hidden)

        def place(rows: int, row: Column) -> torch.Tensor:
            # A wider product is padded, and the head will cut it down.
            is_whole = rows == len(hidden) and row.shape == (self._vocab_size,)
            if destination and is_whole and (final := destination(row)) is not None:
                # Touches each page, so that the product's threads do not contend on page faults.
                final.view(-1)[::1024].zero_()
                return final
            return self._workspace.empty("logits", (rows, *row.shape), row.dtype, hidden.device)

        with _Redirected(self._vocab_size, place):
            return self._head(hidden)


class _Redirected(TorchFunctionMode):
    """Sends the first linear layer as wide as the vocabulary to `place`. The rest is unchanged."""

    def __init__(self, vocab_size: int, place: Callable[[int, Column], torch.Tensor]) -> None:
        super().__init__()
        self._vocab_size, self._place, self._is_done = vocab_size, place, False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.linear and not (self._is_done or kwargs or types):
            x, weight, bias = args[0], args[1], args[2] if args[2:] else None
            plain = x.ndim == 2 and all(y is None or y.dtype == x.dtype for y in (weight, bias))
            if plain and len(weight) >= self._vocab_size:
                self._is_done = True
                out = self._place(len(x), Column(x.dtype, (len(weight),)))
                return native.multiply(x, weight, bias, out)
        return func(*args, **kwargs or {})
