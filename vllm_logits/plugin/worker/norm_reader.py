"""Finds the model's final norm. vLLM has no interface for it, so it is recognised by its values."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from vllm_logits.compute.final_norm import FinalNorm
from vllm_logits.head.fetch import TOLERANCES

_EPS = 1e-5  # A norm that does not say has torch's default, as in OLMo. `find` checks it.


@dataclass(frozen=True)
class NormModule:
    """A module of the model, and how to read it as a `FinalNorm`.

    Attributes:
        offset: What the module adds to its weight. That is 1 in Gemma and Qwen3.5.
        ones: `[H]` ones in float32, on the model's device.
    """

    module: torch.nn.Module
    offset: float
    is_centered: bool
    num_blocks: int
    ones: torch.Tensor

    def read(self) -> FinalNorm:
        """Returns the norm with the module's current weights, which an update may have changed."""
        weight, bias = (getattr(self.module, name, None) for name in ("weight", "bias"))
        eps = getattr(self.module, "variance_epsilon", None) or vars(self.module).get("eps", _EPS)
        return FinalNorm(
            self.ones if weight is None else weight.detach().float() + self.offset,
            torch.zeros_like(self.ones) if bias is None else bias.detach().float(),
            float(eps),
            self.is_centered,
            self.num_blocks,
        )


def find(
    model: torch.nn.Module, num_blocks: int, last_layer: torch.Tensor, hidden: torch.Tensor
) -> NormModule | None:
    """Returns the norm that turns the last layer into the LM head's input, both `[tokens, H]`.

    These are from a real forward pass. If they match, a lens at that layer gives the real logits.
    """
    ones = torch.ones(hidden.shape[1], device=hidden.device)
    # Real states would hide a wrong `eps` or a missing mean, so these are small and off-centre.
    noise = torch.randn(4, len(ones), generator=torch.Generator().manual_seed(0))
    trial = ((noise + 1) * torch.tensor([1e-3, 1e-2, 1, 10])[:, None]).to(hidden)
    for module, offset, is_centered in itertools.product(_norms_in(model), (0, 1), (False, True)):
        candidate = NormModule(module, offset, is_centered, num_blocks, ones)
        with contextlib.suppress(Exception):  # The module takes other arguments.
            if (norm := candidate.read()).weight.shape != ones.shape:
                continue  # A kernel might read past the end of a narrower weight.
            own = module(trial.clone())
            own = own[0] if isinstance(own, tuple) else own
            if _is_close(norm(trial), own) and _is_close(norm(last_layer), hidden):
                return candidate
    return None


def is_in_head(head: Callable[..., Any], last_layer: torch.Tensor, hidden: torch.Tensor) -> bool:
    """Returns whether the LM head takes the last layer as it is, and normalises that itself.

    Such a head ignores the scale of its input. It may give a tensor-parallel rank no logits.
    """
    if not _is_close(last_layer, hidden):
        return False
    once, twice = (head(hidden[:2] * scale) for scale in (1, 2))
    return once is None or _is_close(twice, once)


def _norms_in(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yields the norms that are outside every list of blocks."""
    for child in module.children():
        if "norm" in type(child).__name__.lower():
            yield child
        elif not isinstance(child, torch.nn.ModuleList):
            yield from _norms_in(child)


def _is_close(ours: torch.Tensor, real: torch.Tensor) -> bool:
    """Allows a few roundings of each value. Rows of only zeros, or with a NaN, prove nothing."""
    size = real.float().abs()
    slack = TOLERANCES[real.dtype] * (size + size.mean(1, keepdim=True))
    return bool(size.any() and ((ours - real).abs() <= slack).all())
