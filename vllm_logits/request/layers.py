"""The numbers of a model's layers, as the options `layers` and `lens` and the setting give them.

Layer k is the residual stream after k blocks. So 0 is the input of the first block, and n, the
number of blocks, is the input of the final norm. A negative k counts from n + 1, so -1 is n.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_logits.checks import OptionError, is_integer, refuse

MAX_LAYERS = 1024  # No model has this many.


def read_layers(value: Any) -> tuple[int, ...]:
    """Validates a list of layers, as far as is possible without the model."""
    given = value.tolist() if isinstance(value, np.ndarray | torch.Tensor) else value
    is_list = isinstance(given, list | tuple | range) and 0 < len(given) <= MAX_LAYERS
    if not is_list or not all(map(is_integer, given)):
        refuse("", f"a list of 1 to {MAX_LAYERS:,} layer numbers, such as [0, 12, -1]", value)
    return tuple(map(int, given))


def counted_from_zero(option: str, layer: int, num_blocks: int) -> int:
    if not -num_blocks - 1 <= layer <= num_blocks:
        raise OptionError(
            option,
            f"names layer {layer}, but this model has {num_blocks} blocks. Its layers are 0 to "
            f"{num_blocks}, or -{num_blocks + 1} to -1 from the end.",
        )
    return layer % (num_blocks + 1)


class Available(NamedTuple):
    """The layers that an engine offers, or that a result holds.

    Attributes:
        num_blocks: The model's n. If it is None, negative numbers are refused.
        advice: The end of the error for a layer that is not among `layers`.
    """

    layers: Sequence[int]
    num_blocks: int | None
    advice: str

    def find(self, option: str, layer: int) -> int:
        """Returns the layer's number from 0, or refuses it."""
        if self.num_blocks is not None:
            layer = counted_from_zero(option, layer, self.num_blocks)
        if layer not in self.layers:
            raise OptionError(option, f"names layer {layer}, {self.advice}")
        return layer

    def find_all(self, option: str, layers: Sequence[int]) -> tuple[int, ...]:
        found = tuple(self.find(option, layer) for layer in layers)
        if len(set(found)) < len(found):
            repeated = max(found, key=found.count)
            raise OptionError(option, f"names layer {repeated} more than once. Give each once.")
        return found
