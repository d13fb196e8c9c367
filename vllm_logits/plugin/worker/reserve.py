"""As an engine starts, keeps GPU memory for logits out of the KV cache.

vLLM gives its cache whatever is free after its own trial steps, in which nobody asks for logits. So
each worker holds an unused tensor of our share through those steps.
"""

import hashlib
import logging
from collections.abc import Callable
from typing import Any

import torch

from vllm_logits.compute import budget
from vllm_logits.memory import format_bytes
from vllm_logits.request.columns import Column
from vllm_logits.request.settings import Settings

logger = logging.getLogger("vllm.logits")

_RESERVED = "_logits_reserved"
_WAY_OUT = (
    """To lower that, give --additional-config '{"logits": {"max_gpu_bytes": 268435456}}', or """
    """turn logits off with '{"logits": {"allowed_views": []}}'."""
)


def gives_rows(config: Any) -> bool:
    return config.model_config.runner_type == "generate" and bool(Settings.of(config).allowed_views)


def is_on_cpu(config: Any) -> bool:
    return config.device_config.device_type == "cpu"


def share_of(config: Any) -> int:
    """Returns the bytes to reserve. Where the cache's size is given, that would change nothing."""
    from vllm import envs

    cache, model, steps = config.cache_config, config.model_config, config.scheduler_config
    # A startup plan sets this size too, but vLLM may then go on to measure the free memory.
    is_sized = cache.kv_cache_memory_bytes and not envs.VLLM_ENABLE_STARTUP_PLAN
    is_sized = is_sized or cache.num_gpu_blocks_override
    if is_sized or is_on_cpu(config) or not gives_rows(config):
        return 0
    sampled = steps.max_num_seqs * (1 + config.num_speculative_tokens)
    logits = Column(model.head_dtype, (model.get_vocab_size(),))
    return budget.needed_bytes(Settings.of(config), logits, sampled)


def reserve(profile: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
    """The tensor is made before the profiling run, so that it comes on top of that run's peak."""
    size = share_of(runner.vllm_config) if runner.is_last_pp_rank else 0
    if size and _RESERVED not in vars(runner):
        vars(runner)[_RESERVED] = torch.empty(size, dtype=torch.uint8, device=runner.device)
        logger.info("Reserved %s of GPU memory for logits. %s", format_bytes(size), _WAY_OUT)
    profile(runner, *args, **kwargs)


def release(warm_up: Callable[..., Any], worker: Any) -> Any:
    """By now the cache has its size, so what is freed stays free for our steps."""
    result = warm_up(worker)
    vars(worker.model_runner)[_RESERVED] = None
    return result


def key_startup_plan(
    fingerprint: Callable[..., str], vllm_config: Any, *args: Any, **kwargs: Any
) -> str:
    """`VLLM_ENABLE_STARTUP_PLAN` reuses a cache size, which must have been found with our share."""
    key, share = fingerprint(vllm_config, *args, **kwargs), share_of(vllm_config)
    return hashlib.sha256(f"{key} {share}".encode()).hexdigest()[: len(key)] if share else key


def explain_shortage(initialize: Callable[..., Any], core: Any, vllm_config: Any) -> Any:
    """In the core. Both torch's error and vLLM's own about a small cache speak of memory."""
    share = share_of(vllm_config)
    try:
        return initialize(core, vllm_config)
    except (RuntimeError, ValueError) as error:
        if share and "memory" in str(error).lower():
            ours = f"vllm-logits reserves {format_bytes(share)} of each GPU's memory for logits."
            error.args = (f"{error}\n{ours} {_WAY_OUT}",)
        raise
