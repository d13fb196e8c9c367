"""All that differs between the supported releases of vLLM. Elsewhere, code is the same for all."""

import functools
import importlib.metadata
import re
from collections.abc import Callable
from typing import Any

from vllm_logits.plugin.reads import READS
from vllm_logits.plugin.seams import RUNNER, SHARED, Seam
from vllm_logits.plugin.selection import limit_cache_hit

OLDEST, NEWEST = (0, 33), (0, 35)
SUPPORTED = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)

# Each is the release that made a change, the seams from then on, and those before it.
_CHANGES = (
    (
        (0, 34),
        [
            Seam(
                "vllm.v1.request",
                "Request",
                {"get_prefix_cache_hit_limit": "selection:limit_cache_hit"},
            ),
            Seam(
                "vllm.v1.worker.gpu.model_states.interface",
                "ModelState",
                uses="compute_sample_logits",
            ),
            Seam(*RUNNER, uses="model_state"),
        ],
        [
            Seam(
                "vllm.v1.core.kv_cache_manager",
                "KVCacheManager",
                {"get_computed_blocks request max_cache_hit_length": "versions:limit_lookup"},
            ),
        ],
    ),
    (
        (0, 35),
        [Seam(*RUNNER, {"on_target_weights_replaced ...": "head_reader:note_new_weights"})],
        [
            Seam(*RUNNER, {"reload_weights ...": "head_reader:note_new_weights"}),
            Seam(
                "vllm.v1.worker.gpu_worker",
                "Worker",
                {"finish_weight_update ...": "head_reader:note_new_weights"},
            ),
        ],
    ),
)


@functools.cache
def installed() -> tuple[int, ...]:
    """A build from source that has no release's number counts as the newest."""
    numbers = tuple(map(int, re.findall(r"\d+", importlib.metadata.version("vllm"))[:2]))
    return numbers if numbers > (0, 1) else NEWEST


def seams() -> list[Seam]:
    own = (newer if installed() >= since else older for since, newer, older in _CHANGES)
    return [*(seam for each in own for seam in each), *SHARED, *READS]


def limit_lookup(
    lookup: Callable[..., Any], manager: Any, request: Any, max_cache_hit_length: int | None = None
) -> Any:
    """Before 0.34, a request has no limit of its own on its cache hit."""
    usual = request.num_tokens - 1 if max_cache_hit_length is None else max_cache_hit_length
    return lookup(manager, request, limit_cache_hit(lambda _: usual, request))


def sample_logits_method(runner: Any) -> tuple[Any, str]:
    """The object and the method from which the runner's `sample` gets its raw logits."""
    if installed() < (0, 34):
        return runner.model, "compute_logits"
    return runner.model_state, "compute_sample_logits"


def uses_older_runner(config: Any) -> bool:
    """0.33 still has its first model runner, which we do not wrap."""
    return not getattr(config, "use_v2_model_runner", True)


def lora_adapts_head_by_default(lora_config: Any) -> bool:
    """Before 0.35 it always does."""
    return getattr(lora_config, "enable_embedding_modules", True)


def kv_cache_specs(runner: Any) -> list[Any]:
    if installed() < (0, 35):
        return list(runner.get_kv_cache_spec().values())
    return [layer.spec for layer in runner.get_kv_cache_layer_configs().values()]


def chosen_tokenize_limit(args: Any) -> int | None:
    """The limit on `/tokenize`, if the server's operator has set one. 0.33 has none."""
    from vllm import envs

    flag = getattr(args, "max_tokenize_tokens", None)
    limit = getattr(envs, "VLLM_MAX_TOKENIZE_TOKENS", None) if flag is None else flag
    return limit if limit is not None and limit > 0 else None
