"""Calls the LM head for the chunk loop, and on a CPU chooses where its output goes."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vllm_logits.compute.device import Workspace
from vllm_logits.compute.kernels import native
from vllm_logits.request.columns import Column

# This takes the type of a row of logits, and returns their place in the results, if they have one.
OutputBuffer = Callable[[Column], torch.Tensor | None]


class Projection:
    """Calls a model's LM head, including whatever that does besides the matrix product.

    On a CPU the product is written straight into the results, or else into the workspace, so that
    no chunk pays for page faults. The logits are then valid only until the next call.
    """

    def __init__(
        self, head: Callable[[torch.Tensor], torch.Tensor], vocab_size: int, workspace: Workspace
    ) -> None:
        self._head, self._vocab_size, self._workspace = head, vocab_size, workspace

    def __call__(
        self, hidden: torch.Tensor, destination: OutputBuffer | None = None
    ) -> torch.Tensor:
        """Maps `[R, H]` hidden states to `[R, V]` logits. The head may overwrite `hidden`."""
        if not hidden.is_cpu:
            return self._head(hidden)

        def place(rows: int, row: Column) -> torch.Tensor:
            # A product that is wider than the vocabulary has padding, which the head cuts off.
            is_whole = rows == len(hidden) and row.shape == (self._vocab_size,)
            if destination and is_whole and (final := destination(row)) is not None:
                # Touch each page first, or the product's threads would contend on page faults.
                final.view(-1)[::1024].zero_()
                return final
            return self._workspace.empty("logits", (rows, *row.shape), row.dtype, hidden.device)

        with _Redirected(self._vocab_size, place):
            return self._head(hidden)


class _Redirected(TorchFunctionMode):
    """Makes the first `linear` that spans the vocabulary write into the tensor from `place`."""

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
