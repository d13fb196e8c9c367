"""Mixtures of experts in plain torch. vLLM's own code routes the tokens."""

from types import ModuleType
from typing import Any

import torch
from torch.nn.functional import gelu, linear, silu

from vllm_logits.cpu.errors import refuse

# gpt-oss's activation.
_LIMIT, _SHARPNESS = 7.0, 1.702


def install(module: ModuleType) -> None:
    """Takes the place of the compiled operators that vLLM's CPU experts call."""
    vars(module).update(cpu_prepack_moe_weight=lambda weight, isa: weight, cpu_fused_moe=_mix)


def _mix(
    out: torch.Tensor,
    states: torch.Tensor,
    up: torch.Tensor,
    down: torch.Tensor,
    up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
    weights: torch.Tensor,
    chosen: torch.Tensor,
    activation: str,
    isa: Any,
    is_weighted: bool = False,
) -> None:
    """`chosen` and `weights` are `[tokens, k]`. `out` may be `states` itself."""
    total = torch.zeros_like(states)
    for expert in chosen.unique().tolist():
        tokens, places = (chosen == expert).nonzero(as_tuple=True)
        inner = linear(states[tokens], up[expert], None if up_bias is None else up_bias[expert])
        bias = None if down_bias is None else down_bias[expert]
        result = linear(_gated(inner, activation), down[expert], bias)
        total.index_add_(
            0, tokens, result if is_weighted else result.mul_(weights[tokens, places, None])
        )
    out.copy_(total)


def _gated(inner: torch.Tensor, activation: str) -> torch.Tensor:
    if activation == "swigluoai":  # whose gates and values alternate
        gate, value = inner[:, 0::2].clamp(max=_LIMIT), inner[:, 1::2].clamp(-_LIMIT, _LIMIT)
        return gate * (gate * _SHARPNESS).sigmoid() * (value + 1)
    if activation not in ("silu", "gelu", "gelu_tanh"):
        refuse(f"experts with the activation {activation}")
    gate, value = inner.chunk(2, dim=1)
    if activation == "silu":
        return silu(gate) * value
    return gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * value
