"""Replaces vLLM's slowest kernels by our stand-ins. The rest run under Triton's interpreter."""

import functools
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vllm_logits.cpu import bookkeeping, delta_rule, experts, sampling
from vllm_logits.plugin.compat.patching import when_imported, wrap

_GPU, _LAYERS = "vllm.v1.worker.gpu", "vllm.model_executor.layers"
_FASTER: dict[str, Callable[..., Any]] = {
    f"{_GPU}.block_table:BlockTables.compute_slot_mappings": bookkeeping.slot_mappings,
    f"{_GPU}.block_table:BlockTables.gather_block_tables": bookkeeping.gather_block_tables,
    f"{_GPU}.buffer_utils:_apply_write_kernel": bookkeeping.staged_writes,
    f"{_GPU}.input_batch:combine_sampled_and_draft_tokens": bookkeeping.decode_inputs,
    f"{_GPU}.input_batch:get_num_sampled_and_rejected": bookkeeping.sampled_and_rejected,
    f"{_GPU}.input_batch:post_update": bookkeeping.record_step,
    f"{_GPU}.input_batch:prepare_pos_seq_lens": bookkeeping.positions,
    f"{_GPU}.input_batch:prepare_prefill_inputs": bookkeeping.prefill_inputs,
    f"{_GPU}.metrics.logits:get_num_nans": sampling.count_nans,
    f"{_GPU}.sample.gumbel:apply_temperature": sampling.temperature,
    f"{_GPU}.sample.gumbel:gumbel_sample": sampling.gumbel,
    f"{_GPU}.sample.logprob:_ranks_kernel": sampling.ranks,
    f"{_GPU}.sample.logprob:compute_token_logprobs": sampling.token_logprobs,
    f"{_GPU}.sample.min_p:apply_min_p": sampling.min_p,
    f"{_GPU}.sample.penalties:apply_penalties": sampling.penalties,
    f"{_GPU}.sample.prompt_logprob:get_prompt_logprobs_token_ids": bookkeeping.next_tokens,
    f"{_GPU}.structured_outputs:_apply_grammar_bitmask_kernel": sampling.grammar_mask,
    "vllm.v1.sample.ops.topk_topp_sampler:apply_top_k_top_p": sampling.top_k_top_p,
}


@dataclass
class StandIn:
    """Runs `faster`, or the original if `faster` returns NotImplemented for a rare argument.

    It can be called as a function, as a Triton kernel (`kernel[grid](...)`) or as a method.
    """

    faster: Callable[..., Any]
    original: Any

    def run(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = self.faster(*args, **kwargs)
        if result is NotImplemented:
            return (self.original if grid is None else self.original[grid])(*args, **kwargs)
        return result

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(None, *args, **kwargs)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return functools.partial(self.run, grid)

    def __get__(self, instance: Any, owner: type) -> Callable[..., Any]:
        return self if instance is None else functools.partial(self, instance)


def _only_matrices(prepare: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    """Skips convolutions, whose weights vLLM would pack for an AVX-512 kernel that is missing."""
    if layer.weight.ndim == 2:
        prepare(layer, *args, **kwargs)


def _avoid_compiled_products(utils: Any) -> None:
    # On a CPU with AMX, vLLM would hand 16-bit weights to a kernel that the wheel lacks.
    utils.check_cpu_sgl_kernel = lambda *shape_and_dtype: False
    wrap(utils, "dispatch_cpu_unquantized_gemm", _only_matrices)


def _expand_lora(
    expand: Callable[..., None],
    inputs: Tensor,
    weights: Tensor,
    output: Tensor,
    adapters: Tensor,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Zeroes the rows with no adapter (-1), to which some releases would apply the last adapter."""
    expand(inputs.masked_fill(adapters[:, None] < 0, 0), weights, output, adapters, *args, **kwargs)


def _fix_lora(operators: Any) -> None:
    for name in ("bgmv_expand", "bgmv_expand_slice"):
        wrap(operators, name, _expand_lora)


# These modules are patched on import, mostly because they call operators that the wheel lacks.
_ADAPTED: dict[str, Callable[[Any], None]] = {
    f"{_LAYERS}.utils": _avoid_compiled_products,
    f"{_LAYERS}.fused_moe.experts.cpu_moe": experts.install,
    f"{_LAYERS}.mamba.ops.cpu.gdn_attention": delta_rule.install,
    "vllm.lora.ops.torch_ops.lora_ops": _fix_lora,
}


def replaced() -> list[str]:
    """Names the kernels that we replace, and the modules that we adapt."""
    return [*_FASTER, *_ADAPTED]


@functools.cache
def install() -> dict[str, StandIn]:
    # This import replaces torch's streams and events, so it must precede vLLM's GPU modules.
    import vllm.v1.worker.cpu.shm  # noqa: F401

    for module, adapt in _ADAPTED.items():
        when_imported(module, adapt)

    stand_ins = {name: StandIn(new, pkgutil.resolve_name(name)) for name, new in _FASTER.items()}
    for name, stand_in in stand_ins.items():
        module, path = name.split(":")
        owner, _, attribute = path.rpartition(".")
        # A function may also have been imported by name into other modules.
        holders = [m for key, m in list(sys.modules.items()) if key.startswith("vllm.")]
        for holder in [pkgutil.resolve_name(f"{module}:{owner}")] if owner else holders:
            if getattr(holder, "__dict__", {}).get(attribute) is stand_in.original:
                setattr(holder, attribute, stand_in)
    return stand_ins
