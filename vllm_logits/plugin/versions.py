"""All that differs between the supported releases of vLLM. Elsewhere, code is the same for all."""

import functools
import importlib.metadata
import re
from collections.abc import Callable
from typing import Any

from vllm_logits.plugin import core
from vllm_logits.plugin.seams import RUNNER, SHARED, Seam
from vllm_logits.plugin.worker import taps

OLDEST, NEWEST = (0, 33), (0, 35)
SUPPORTED = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)

# Each is the release that made a change, the seams from then on, and those before it.
_CHANGES = (
    (
        (0, 34),
        [
            Seam(
                "vllm.v1.request", "Request", {"get_prefix_cache_hit_limit": "core:limit_cache_hit"}
            ),
            Seam(
                "vllm.v1.worker.gpu.model_states.interface",
                "ModelState",
                {"compute_sample_logits": "worker.taps:raw"},
            ),
        ],
        [
            Seam(
                "vllm.v1.core.kv_cache_manager",
                "KVCacheManager",
                {"get_computed_blocks request max_cache_hit_length": "versions:limit_lookup"},
            ),
            Seam(*RUNNER, {"sample": "versions:tap_the_model"}),
        ],
    ),
    (
        (0, 35),
        [Seam(*RUNNER, {"on_target_weights_replaced": "worker.head:note_new_weights"})],
        [
            Seam(*RUNNER, {"reload_weights": "worker.head:note_new_weights"}),
            Seam(
                "vllm.v1.worker.gpu_worker",
                "Worker",
                {"finish_weight_update": "worker.head:note_new_weights"},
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
    """In the order of wrapping, so a release's own wrappers are inside the shared ones."""
    own = (newer if installed() >= since else older for since, newer, older in _CHANGES)
    return [*(seam for each in own for seam in each), *SHARED]


def limit_lookup(
    lookup: Callable[..., Any], manager: Any, request: Any, max_cache_hit_length: int | None = None
) -> Any:
    """Before 0.34, a request has no limit of its own on its cache hit."""
    usual = request.num_tokens - 1 if max_cache_hit_length is None else max_cache_hit_length
    return lookup(manager, request, core.limit_cache_hit(lambda _: usual, request))


def tap_the_model(sample: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    """Before 0.34, `sample` calls the model's `compute_logits` itself."""
    if taps.current_step.get() is None:
        return sample(runner, *args, **kwargs)
    compute = runner.model.compute_logits
    runner.model.compute_logits = functools.partial(taps.raw, compute)
    try:
        return sample(runner, *args, **kwargs)
    finally:
        runner.model.compute_logits = compute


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
