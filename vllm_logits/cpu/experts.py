"""Computes mixture-of-experts layers in plain torch, after vLLM has routed the tokens."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, silu

from vllm_logits.cpu import unsupported

_LIMIT, _SHARPNESS = 7.0, 1.702  # These are the constants of gpt-oss's activation, "swigluoai".


def install(module: ModuleType) -> None:
    """Replaces the compiled operators that vLLM's CPU experts call."""
    vars(module).update(cpu_prepack_moe_weight=lambda weight, isa: weight, cpu_fused_moe=_mix)


def _mix(
    out: Tensor,
    states: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    weights: Tensor,
    chosen: Tensor,
    activation: str,
    isa: Any,
    is_weighted: bool = False,
) -> None:
    """Mixes the experts, given `[tokens, k]` `chosen` and `weights`. `out` may be `states`."""
    total = torch.zeros_like(states)
    for expert in chosen.unique().tolist():
        tokens, places = (chosen == expert).nonzero(as_tuple=True)
        inner = linear(states[tokens], up[expert], None if up_bias is None else up_bias[expert])
        bias = None if down_bias is None else down_bias[expert]
        result = linear(_gated(inner, activation), down[expert], bias)
        weighted = result if is_weighted else result.mul_(weights[tokens, places, None])
        total.index_add_(0, tokens, weighted)
    out.copy_(total)


def _gated(inner: Tensor, activation: str) -> Tensor:
    if activation == "swigluoai":  # Its gates and values are interleaved.
        gate, value = inner[:, 0::2].clamp(max=_LIMIT), inner[:, 1::2].clamp(-_LIMIT, _LIMIT)
        return gate * (gate * _SHARPNESS).sigmoid() * (value + 1)
    if activation not in ("silu", "gelu", "gelu_tanh"):
        unsupported(f"experts with the activation {activation}")
    gate, value = inner.chunk(2, dim=1)
    if activation == "silu":
        return silu(gate) * value
    return gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * value
