"""As a worker starts: keeps memory for logits out of the KV cache, and compiles the kernels.

vLLM gives its cache whatever is free after its own trial steps, in which nobody asks for logits.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

from vllm_logits.compute import warmup
from vllm_logits.compute.device import Workspace
from vllm_logits.memory import format_bytes
from vllm_logits.plugin import ranks
from vllm_logits.plugin.worker_state import WorkerState, made_state, state_of
from vllm_logits.request.columns import Column, HeadShape
from vllm_logits.request.settings import Settings

logger = logging.getLogger("vllm.logits")


def set_aside(profile: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
    """Held before the profiling run, so that it comes on top of that run's peak."""
    config, settings = runner.vllm_config, Settings.of(runner.vllm_config)
    gives_rows = runner.is_last_pp_rank and config.model_config.runner_type == "generate"
    if state_of(runner) or not gives_rows or not settings.allowed_views:
        return profile(runner, *args, **kwargs)
    state, logits = made_state(runner), _logits_of(runner)
    size = warmup.held_bytes(_limits_of(runner), logits, settings)
    with _noting_trouble(state):
        state.reserved = torch.empty(size, dtype=torch.uint8, device=runner.device)
    profile(runner, *args, **kwargs)
    if config.cache_config.kv_cache_memory_bytes or config.cache_config.num_gpu_blocks_override:
        state.reserved = None  # the cache's size is given, so holding it would change nothing
    if state.reserved is not None:
        logger.info(
            "Set aside %s for logits. With the setting allowed_views: [], that is nothing.",
            format_bytes(size),
        )


def rehearse(sample: Callable[..., None], runner: Any, hidden_states: Any) -> None:
    """vLLM runs its sampler on dummy rows more than once, and first in its profiling run."""
    sample(runner, hidden_states)
    state = state_of(runner)
    if state is None or state.reserved is None or state.is_rehearsed:
        return
    state.is_rehearsed, settings = True, Settings.of(runner.vllm_config)
    shape = HeadShape(Column.of(hidden_states), _logits_of(runner))
    # Apart, since a rank that failed here would leave the others waiting in the head.
    with _noting_trouble(state):
        size = warmup.bytes_of_values(shape.vocab_size, settings)
        values = hidden_states.new_empty(size, dtype=torch.uint8)
    if state.reserved is None or runner.model_config.is_diffusion:
        return
    # A workspace of its own, since on a CPU that keeps its buffers.
    workspace = Workspace(state.workspace.staging) if state.is_output_rank else None
    with _noting_trouble(state), torch.inference_mode():
        work = (hidden_states, shape, state.reserved, _limits_of(runner), settings, workspace)
        logits = warmup.rehearse(runner.model.compute_logits, *work)
        del values
        if hidden_states.is_cuda and logits is not None:
            warmup.compile_kernels(logits, runner.device, settings)


def hand_back(warm_up: Callable[..., Any], worker: Any) -> Any:
    """By now the cache has its size, so what is freed stays free for our steps."""
    result = warm_up(worker)
    if (state := state_of(worker.model_runner)) is not None:
        state.reserved = None
    return result


def _limits_of(runner: Any) -> warmup.StepLimits:
    drafts = runner.vllm_config.num_speculative_tokens
    return warmup.StepLimits(runner.max_num_tokens, runner.max_num_reqs, drafts)


def _logits_of(runner: Any) -> Column:
    return Column(runner.model_config.head_dtype, (runner.model_config.get_vocab_size(),))


@contextlib.contextmanager
def _noting_trouble(state: WorkerState) -> Iterator[None]:
    """On all ranks, if any fails. An engine that nobody asks for logits must still start."""
    own = None
    try:
        yield
    except Exception as error:
        own = f"{type(error).__name__}: {error}"
    if cause := next(filter(None, ranks.from_all(own)), None):
        state.reserved = None
        state.trouble = (
            f"no memory could be set aside for logits as the engine started ({cause}). Lower "
            "max_num_seqs, or narrow the setting allowed_views"
        )
        logger.error("Requests for logits will fail: %s.", state.trouble)
