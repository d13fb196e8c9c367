"""Computes Qwen3.5's linear attention (a gated delta rule) in plain torch, a token at a time.

vLLM keeps two states for each request: the last inputs of a short convolution, and a matrix for
each head that maps keys to values.
"""

import itertools
from types import ModuleType
from typing import Any, get_type_hints

import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu, softplus


def install(module: ModuleType) -> None:
    """Replaces vLLM's CPU function, which needs compiled kernels, before vLLM registers it."""

    def core(mixed_qkv: Any, b: Any, a: Any, core_attn_out: Any, layer_name: Any) -> None:
        context = module.get_forward_context()
        layer = context.no_compile_layers[module._resolve_layer_name(layer_name)]
        if context.attn_metadata is not None:  # A profiling run has no metadata and no cache.
            recents, matrices = layer.kv_cache
            recents = recents if module.is_conv_state_dim_first() else recents.transpose(1, 2)
            batch = context.attn_metadata[layer.prefix]
            _step(layer, batch, (recents, matrices), mixed_qkv, b, a, core_attn_out)

    # torch infers the custom operator's schema from the annotations.
    core.__annotations__ = get_type_hints(module.cpu_gdn_attention_core) | {"return": None}
    vars(module)["cpu_gdn_attention_core"] = core


def _step(
    layer: Any, batch: Any, states: Any, inputs: Tensor, b: Tensor, a: Tensor, out: Tensor
) -> None:
    """Fills `out` and updates `states`: `[slots, channels, inputs]`, `[slots, heads, V, K]`."""
    recents, matrices = states
    decays = (-layer.A_log.float().exp() * softplus(a.float() + layer.dt_bias)).exp()
    strengths = b.float().sigmoid()
    count = batch.num_decodes + batch.num_prefills
    bounds = itertools.pairwise(batch.non_spec_query_start_loc[: count + 1].tolist())

    def advance(recent: Tensor, matrix: Tensor, rows: slice) -> None:
        history = torch.cat([recent.to(inputs.dtype), inputs[rows].T], dim=1)
        recent.copy_(history[:, -recent.shape[1] :])
        mixed = conv1d(history, layer.conv1d.weight, layer.conv1d.bias, groups=len(history))
        heads = _heads(layer, silu(mixed).T.float(), len(matrix))
        out[rows] = _recur(matrix, *heads, decays[rows], strengths[rows])

    for request, (begin, end) in enumerate(bounds):
        slot = int(batch.non_spec_state_indices_tensor[request])
        recent, matrix = recents[slot], matrices[slot]
        if request >= batch.num_decodes and not batch.has_initial_state[request]:
            recent.zero_()
            matrix.zero_()
        # For prefix caching, vLLM may want the states from inside a prefill. Slot 0 means nowhere.
        checkpoint = getattr(batch, "checkpoint", None)
        if checkpoint is not None and (offset := checkpoint.offsets[request]):
            advance(recent, matrix, slice(begin, begin := begin + offset))
            if saved := int(checkpoint.state_indices[request]):
                recents[saved], matrices[saved] = recent, matrix
        if begin < end:
            advance(recent, matrix, slice(begin, end))


def _heads(layer: Any, mixed: Tensor, count: int) -> tuple[Tensor, ...]:
    """Returns L2-normalized queries and keys, and values, each `[tokens, count, head size]`."""
    queries, keys, values = (x[0] for x in layer.rearrange_mixed_qkv(mixed.contiguous()))
    normalized = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (queries, keys))
    queries, keys = (x.repeat_interleave(count // x.shape[1], dim=1) for x in normalized)
    return queries * queries.shape[2] ** -0.5, keys, values


def _recur(stored: Tensor, *by_token: Tensor) -> Tensor:
    """Runs the recurrence: each token decays the state matrix, and corrects it at its own key."""
    matrix, results = stored.float(), []
    for query, key, value, decay, strength in zip(*by_token, strict=True):
        matrix = matrix * decay[:, None, None]
        correction = (value - (matrix @ key[:, :, None])[:, :, 0]) * strength[:, None]
        matrix = matrix + correction[:, :, None] * key[:, None, :]
        results.append((matrix @ query[:, :, None])[:, :, 0])
    stored.copy_(matrix)
    return torch.stack(results)
