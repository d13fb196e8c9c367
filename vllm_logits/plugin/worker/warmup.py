"""Compiles the kernels that steps with logits need, all at once, so that no later step has to.

That happens in the first such step, so an engine that gets no requests for logits compiles none.
"""

import itertools
from typing import Any

import torch

from vllm_logits.compute.kernels import cuda
from vllm_logits.plugin.compat.patching import Original
from vllm_logits.plugin.errors import logger
from vllm_logits.plugin.worker import layer_taps, reserve
from vllm_logits.plugin.worker.worker_state import ensure_state
from vllm_logits.request.settings import Settings

# Triton compiles a kernel anew for a size of 1, for a multiple of 16, and for any other.
_BATCH_SIZES = (1, 2, 16)


def at_start(warm_up: Original, worker: Any) -> Any:
    """Wraps vLLM's warm-up, which follows the sizing of the KV cache."""
    runner = worker.model_runner
    # `--jit-monitor-mode error` forbids compiling a kernel after the warm-up.
    is_strict = runner.vllm_config.observability_config.jit_monitor_mode == "error"
    if is_strict and runner.is_last_pp_rank and reserve.serves_logits(runner.vllm_config):
        compile_once(runner)
    result = warm_up(worker)
    layer_taps.finish_checks(worker)
    reserve.release(runner)
    return result


def compile_once(runner: Any) -> None:
    state = ensure_state(runner)
    if state.is_warm or runner.device.type != "cuda":
        return
    from vllm.utils.gpu_sync_debug import gpu_sync_allowed

    state.is_warm, model = True, runner.model_config
    try:
        with gpu_sync_allowed():
            compile_top_k_top_p(model.get_vocab_size(), runner.device)
            if state.is_output_rank:
                settings = Settings.of(runner.vllm_config)
                compile_kernels(model.head_dtype, model.get_vocab_size(), runner.device, settings)
    except Exception:  # An exception that left the worker would kill the engine.
        logger.exception("The kernels for logits will each be compiled when first needed.")


def compile_kernels(
    dtype: torch.dtype, vocab_size: int, device: torch.device, settings: Settings
) -> None:
    """Compiles and checks every Triton kernel of ours that an allowed view can launch."""
    largest = min(vocab_size, settings.ids_per_row) if "top_k" in settings.allowed_views else 0
    for each in {dtype, torch.float32}:
        for top_k in cuda.top_k_classes(int(largest)):
            cuda.is_verified(device, each, vocab_size, top_k)


def compile_top_k_top_p(vocab_size: int, device: torch.device) -> None:
    """Compiles vLLM's unfused top-k and top-p for `processed` rows. Not every release does so."""
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

    for rows, has_k, has_p in itertools.product(_BATCH_SIZES, (True, False), (True, False)):
        k = torch.ones(rows, dtype=torch.int32, device=device) if has_k else None
        p = torch.full((rows,), 0.5, device=device) if has_p else None
        apply_top_k_top_p(torch.zeros(rows, vocab_size, device=device), k, p)
