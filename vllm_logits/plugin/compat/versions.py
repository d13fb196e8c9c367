"""All that differs between the supported releases of vLLM. No other file tests its version."""

import contextlib
import copy
import functools
import importlib.metadata
import re
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from vllm_logits.plugin.compat.patching import Original
from vllm_logits.plugin.compat.seams import (
    APP_STATE,
    ASYNC_LLM,
    ASYNC_REQUEST_OPTIONS,
    GPU,
    RUNNER,
    SHARED,
    TOKEN_REQUEST,
    WORKER,
    Seam,
)
from vllm_logits.request.spec import extra_args

# We test the five newest releases, and any others back to the one that Dynamo pins. The Makefile
# reads this line, and a test checks that the other files agree with it.
TESTED = "0.31 0.32 0.33 0.34 0.35 0.36"

_RELEASES = [tuple(map(int, each.split("."))) for each in TESTED.split()]
OLDEST, NEWEST = _RELEASES[0], _RELEASES[-1]
SUPPORTED = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)

_OLD_OFFLINE = "vllm.entrypoints.offline_utils:OfflineInferenceMixin"
_OFFLINE = "vllm.entrypoints.common.offline:OfflineInferenceMixin"
_ADD_ALL = "_render_and_add_requests prompts params ... lora_requests priorities"
_ADMIT, _CHECK = "frontend.admit:admit_call", "frontend.self_check:before_call"
_CACHE = "vllm.v1.core.kv_cache_manager:KVCacheManager"
_RENDERER = "vllm.renderers.base:BaseRenderer"
_TEMPLATE = "chat_template chat_template_content_format trust_request_chat_template"
_RELOAD = "reload_weights ... *args **kwargs weights_iterator weights_path is_checkpoint_format"
_GENERATE = f"async generate prompt sampling_params ... request_id {ASYNC_REQUEST_OPTIONS}"
_NEW_WEIGHTS = "ipc.weight_loads:record"

# Only some releases have these seams. `seams.py` lists those that all have.
_CHANGED = (
    # The base class of `LLM` moved, and took over its chat template.
    Seam(_OLD_OFFLINE, {_ADD_ALL: _ADMIT}, before=(0, 32)),
    Seam(_OLD_OFFLINE, {_ADD_ALL: _CHECK}, uses="llm_engine", before=(0, 32)),
    Seam("vllm.entrypoints.llm:LLM", uses="chat_template", before=(0, 32)),
    Seam(_OFFLINE, {_ADD_ALL: _ADMIT}, since=(0, 32)),
    Seam(_OFFLINE, {_ADD_ALL: _CHECK}, uses="llm_engine chat_template", since=(0, 32)),
    # The way to limit a request's prefix cache hit changed twice.
    Seam(
        _CACHE, {"get_computed_blocks request": "core.cache_limit:shorten_request"}, before=(0, 33)
    ),
    Seam(
        _CACHE,
        {"get_computed_blocks request max_cache_hit_length": "core.cache_limit:limit_lookup"},
        since=(0, 33),
        before=(0, 34),
    ),
    Seam(
        "vllm.v1.request:Request",
        {"get_prefix_cache_hit_limit": "core.cache_limit:limit_request"},
        since=(0, 34),
    ),
    # From 0.34, the runner gets its raw logits through a `ModelState`.
    Seam(f"{GPU}.model_states.interface:ModelState", uses="compute_sample_logits", since=(0, 34)),
    Seam(RUNNER, uses="model_state", since=(0, 34)),
    # From 0.35, all of vLLM's weight updates end in one method.
    Seam(RUNNER, {_RELOAD: _NEW_WEIGHTS}, before=(0, 35)),
    Seam(WORKER, {"finish_weight_update ...": _NEW_WEIGHTS}, before=(0, 35)),
    Seam(RUNNER, {"on_target_weights_replaced ...": _NEW_WEIGHTS}, since=(0, 35)),
    # From 0.33, an output has a field that fails its request.
    Seam(ASYNC_LLM, {_GENERATE: "compat.versions:keep_error"}, before=(0, 33)),
    Seam("vllm.v1.engine:EngineCoreOutput", uses="error", since=(0, 33)),
    Seam("vllm.outputs:RequestError", since=(0, 33)),
    # The renderer took over the invalidation of cached images.
    Seam(_RENDERER, uses="mm_processor_cache", before=(0, 33)),
    Seam("vllm.multimodal.cache.lru", mentions="invalidate(", before=(0, 33)),
    Seam(_RENDERER, uses="queue_mm_cache_invalidations", since=(0, 33)),
    # The chat template's settings moved into an object of their own.
    Seam("vllm.renderers.online_renderer:OnlineRenderer", uses=_TEMPLATE, before=(0, 36)),
    Seam(_RENDERER, uses="chat_template_config", since=(0, 36)),
    Seam("vllm.renderers.types:ChatTemplateConfig", uses=_TEMPLATE, since=(0, 36)),
    # Each layer's KV cache spec moved into a configuration of that layer.
    Seam(RUNNER, uses="get_kv_cache_spec", before=(0, 35)),
    Seam(RUNNER, uses="get_kv_cache_layer_configs", since=(0, 35)),
    Seam("vllm.v1.kv_cache_interface:KVCacheLayerConfig", uses="spec", since=(0, 35)),
    # These options exist in only some releases. The functions below explain most of them.
    Seam(TOKEN_REQUEST, uses="output_mode", since=(0, 32)),
    Seam(TOKEN_REQUEST, uses="parse_context", since=(0, 33)),
    Seam(f"{GPU}.async_utils:AsyncKVChecksumOutput", uses="output", since=(0, 36)),
    Seam("vllm.config.vllm:VllmConfig", uses="use_v2_model_runner", before=(0, 34)),
    Seam("vllm.config.vllm:VllmConfig", uses="compilation_config", before=(0, 32)),
    Seam("vllm.config.compilation:CompilationConfig", uses="pass_config", before=(0, 32)),
    Seam("vllm.config.compilation:PassConfig", uses="enable_sp", before=(0, 32)),
    Seam("vllm.config.lora:LoRAConfig", uses="enable_embedding_modules", since=(0, 35)),
    Seam("vllm.envs", uses="VLLM_MAX_TOKENIZE_TOKENS", since=(0, 35)),
    Seam(APP_STATE, mentions="args.max_tokenize_tokens", since=(0, 35)),
    # This key of the model's configuration makes it skip layers for prompt tokens.
    Seam(
        "vllm.models.deepseek_v41.nvidia.model",
        mentions="config.kv_source_layer_ids",
        since=(0, 32),
    ),
)


@functools.cache
def installed() -> tuple[int, ...]:
    """Returns vLLM's (major, minor). A source build with no release number counts as the newest."""
    numbers = tuple(map(int, re.findall(r"\d+", _version())[:2]))
    return numbers if numbers > (0, 1) else NEWEST


def is_tested() -> bool:
    """Returns whether this is a tested release, with or without a label such as "+cu129"."""
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\.post\d+)?(\+(cpu|cu\d+|rocm\d+))?", _version())
    return release is not None and release[1] in TESTED.split()


def has_known_seams() -> bool:
    """Returns whether our tests have found the seams in this very release: x.y.0, not a patch."""
    return is_tested() and _version().partition("+")[0].endswith(".0")


@functools.cache
def _version() -> str:
    return importlib.metadata.version("vllm")


def seams(release: tuple[int, ...] | None = None) -> list[Seam]:
    """Returns the seams of this release, by default the installed one, in the order to wrap."""
    release = release or installed()
    own = [x for x in _CHANGED if x.since <= release and (x.before is None or release < x.before)]
    return own + SHARED


def error_fields(state: Any, message: str) -> dict[str, Any]:
    """Returns the fields of an `EngineCoreOutput` that make `AsyncLLM` raise this error.

    Before 0.33 there are none, so the error is put straight into the request's queue.
    """
    if installed() >= (0, 33):
        from vllm.outputs import RequestError

        return {"error": RequestError("logits_error", message)}
    raise_in_reader(state, message)
    return {}


def raise_in_reader(state: Any, message: str) -> None:
    """Makes `AsyncLLM.generate` raise, in place of the request's unread outputs."""
    from vllm.exceptions import GenerationError

    if state.queue is not None:
        state.queue.put(GenerationError(message))


def keep_error(
    generate: Original, engine: Any, prompt: Any, sampling_params: Any, *args: Any, **kw: Any
) -> Any:
    """Before 0.33, `AsyncLLM` would replace the error of `error_fields` with an empty one."""
    outputs = generate(engine, prompt, sampling_params, *args, **kw)
    return outputs if extra_args(sampling_params).get("logits") is None else _unwrapping(outputs)


async def _unwrapping(outputs: Any) -> AsyncGenerator[Any]:
    from vllm.exceptions import GenerationError

    try:
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                yield output
    except Exception as error:
        if isinstance(error.__cause__, GenerationError):
            raise error.__cause__ from None
        raise


def forget_media(renderer: Any, hashes: Sequence[str]) -> None:
    """Makes the next request that has these images send them to the engine."""
    if installed() >= (0, 33):
        renderer.queue_mm_cache_invalidations(hashes)
    elif (cache := renderer.mm_processor_cache) is not None:
        for each in hashes:
            cache.invalidate(each)


def output_mode(token_request: Any) -> str | None:
    """Returns the `output_mode` of a request to the token route. 0.31 does not have that field."""
    return getattr(token_request, "output_mode", None)


def sample_logits_method(runner: Any) -> tuple[Any, str]:
    """Returns the object and the method from which the runner's `sample` gets its raw logits."""
    if installed() < (0, 34):
        return runner.model, "compute_logits"
    return runner.model_state, "compute_sample_logits"


def async_output_in(output: Any) -> Any:
    """Returns the step's `AsyncOutput`. From 0.36, `enable_kv_checksum` puts it in a wrapper."""
    return getattr(output, "output", output)


def copies_layer_0() -> bool:
    """Before 0.35, the first block may overwrite layer 0, and some models have no tap for it."""
    return installed() >= (0, 35)


def has_sequence_parallel_pass(config: Any) -> bool:
    """Returns whether the compiler splits the residual stream between ranks. 0.32 drops that."""
    return installed() < (0, 32) and bool(config.compilation_config.pass_config.enable_sp)


def uses_older_runner(config: Any) -> bool:
    """Returns whether the engine uses the V1 model runner, which we do not wrap. 0.34 drops it."""
    return not getattr(config, "use_v2_model_runner", True)


def lora_adapts_head_by_default(lora_config: Any) -> bool:
    """Returns whether LoRA adapts `lm_head` if no targets are given. Before 0.35 it always does."""
    return getattr(lora_config, "enable_embedding_modules", True)


def kv_cache_specs(runner: Any) -> list[Any]:
    if installed() < (0, 35):
        return list(runner.get_kv_cache_spec().values())
    return [layer.spec for layer in runner.get_kv_cache_layer_configs().values()]


def chosen_tokenize_limit(args: Any) -> int | None:
    """Returns the token limit of `/tokenize`, if the operator has set one. It came in 0.35."""
    from vllm import envs

    flag = getattr(args, "max_tokenize_tokens", None)
    limit = getattr(envs, "VLLM_MAX_TOKENIZE_TOKENS", None) if flag is None else flag
    return limit if limit is not None and limit > 0 else None


def template_settings(route: Any) -> Any:
    """Returns the object that has an `OnlineRenderer`'s chat template settings. 0.36 moved them."""
    return route if installed() < (0, 36) else route.renderer.chat_template_config


def copy_chat_route(route: Any, renderer: Any) -> Any:
    """Returns a copy of an `OnlineRenderer`, with this renderer and its own template settings."""
    if installed() >= (0, 36):
        renderer = copy.copy(renderer)
        renderer.chat_template_config = copy.copy(template_settings(route))
    route = copy.copy(route)
    route.renderer = renderer
    return route


def new_chat_route(renderer: Any, **settings: Any) -> Any:
    """Returns an `OnlineRenderer` with these `template_settings`."""
    from vllm.renderers.online_renderer import OnlineRenderer

    make = functools.partial(OnlineRenderer, renderer.model_config, renderer, request_logger=None)
    if installed() < (0, 36):
        return make(chat_template_content_format="auto", **settings)
    route = copy_chat_route(make(), renderer)
    for name, value in settings.items():
        setattr(template_settings(route), name, value)
    return route
