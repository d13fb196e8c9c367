"""Keeps adapters off the rows that have none. Some releases' torch LoRA gives them the last one."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from vllm_logits.plugin.compat.patching import wrap


def install(operators: ModuleType) -> None:
    for name in ("bgmv_expand", "bgmv_expand_slice"):
        wrap(operators, name, _expand)


def _expand(
    expand: Callable[..., None],
    inputs: Tensor,
    weights: Tensor,
    output: Tensor,
    adapters: Tensor,
    *args: Any,
    **kwargs: Any,
) -> None:
    """A row's adapter is -1 if it has none."""
    inputs = inputs.masked_fill(adapters[:, None] < 0, 0)
    expand(inputs, weights, output, adapters, *args, **kwargs)
