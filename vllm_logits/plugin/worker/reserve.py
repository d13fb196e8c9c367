"""Reserves GPU memory for logits as an engine starts, so that the KV cache does not take it.

vLLM gives the KV cache whatever is free after its profiling run, which has no requests for logits.
So each worker holds an unused tensor of the size that we need during that run.
"""

import hashlib
from typing import Any

import torch

from vllm_logits.compute import budget
from vllm_logits.memory import format_bytes
from vllm_logits.plugin.compat.patching import Original
from vllm_logits.plugin.errors import logger
from vllm_logits.request.columns import Column
from vllm_logits.request.settings import Settings

_RESERVED = "_logits_reserved"
_ADVICE = (
    """To lower that, give --additional-config '{"logits": {"max_gpu_bytes": 268435456}}', or """
    """turn logits off with '{"logits": {"allowed_views": []}}'."""
)


def serves_logits(config: Any) -> bool:
    return config.model_config.runner_type == "generate" and bool(Settings.of(config).allowed_views)


def is_on_cpu(config: Any) -> bool:
    return config.device_config.device_type == "cpu"


def bytes_to_reserve(config: Any) -> int:
    """Returns the bytes to reserve. That is 0 if the user has fixed the size of the KV cache."""
    from vllm import envs

    cache, model, steps = config.cache_config, config.model_config, config.scheduler_config
    # A startup plan sets this size too, but vLLM may then go on to measure the free memory.
    is_sized = cache.kv_cache_memory_bytes and not envs.VLLM_ENABLE_STARTUP_PLAN
    is_sized = is_sized or cache.num_gpu_blocks_override
    if is_sized or is_on_cpu(config) or not serves_logits(config):
        return 0
    sampled = steps.max_num_seqs * (1 + config.num_speculative_tokens)
    logits = Column(model.head_dtype, (model.get_vocab_size(),))
    return budget.needed_bytes(Settings.of(config), logits, sampled)


def reserve(profile: Original, runner: Any, *args: Any, **kwargs: Any) -> None:
    """Allocates the tensor before the profiling run, so that it adds to that run's peak memory."""
    size = bytes_to_reserve(runner.vllm_config) if runner.is_last_pp_rank else 0
    if size and _RESERVED not in vars(runner):
        vars(runner)[_RESERVED] = torch.empty(size, dtype=torch.uint8, device=runner.device)
        logger.info("Reserved %s of GPU memory for logits. %s", format_bytes(size), _ADVICE)
    profile(runner, *args, **kwargs)


def release(runner: Any) -> None:
    """Frees the tensor. Once vLLM has sized the KV cache, that memory stays free for us."""
    vars(runner)[_RESERVED] = None


def key_startup_plan(fingerprint: Original, vllm_config: Any, *args: Any, **kwargs: Any) -> str:
    """Adds our reservation to the key under which `VLLM_ENABLE_STARTUP_PLAN` saves a cache size."""
    key, size = fingerprint(vllm_config, *args, **kwargs), bytes_to_reserve(vllm_config)
    return hashlib.sha256(f"{key} {size}".encode()).hexdigest()[: len(key)] if size else key


def explain_shortage(initialize: Original, core: Any, vllm_config: Any) -> Any:
    """Names our reservation in a memory error from torch or vLLM. This runs in the engine core."""
    size = bytes_to_reserve(vllm_config)
    try:
        return initialize(core, vllm_config)
    except (RuntimeError, ValueError) as error:
        if size and "memory" in str(error).lower():
            ours = f"vllm-logits reserves {format_bytes(size)} of each GPU's memory for logits."
            error.args = (f"{error}\n{ours} {_ADVICE}",)
        raise
