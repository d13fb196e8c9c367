"""All that differs between the supported releases of vLLM. Elsewhere, code is the same for all."""

import contextlib
import copy
import functools
import importlib.metadata
import re
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from vllm_logits.plugin.compat.reads import READS
from vllm_logits.plugin.compat.seams import (
    ASYNC_REQUEST_OPTIONS,
    RUNNER,
    SHARED,
    TOKEN_REQUEST,
    Seam,
)
from vllm_logits.plugin.worker.selection import limit_cache_hit
from vllm_logits.request.spec import extra_args

# The five newest releases, and the one that Dynamo pins. The Makefile reads this line, and a test
# holds the other files to it.
TESTED = "0.31 0.32 0.33 0.34 0.35 0.36"

_RELEASES = [tuple(map(int, each.split("."))) for each in TESTED.split()]
OLDEST, NEWEST = _RELEASES[0], _RELEASES[-1]
SUPPORTED = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)

_CACHE = ("vllm.v1.core.kv_cache_manager", "KVCacheManager")
_RENDERER = ("vllm.renderers.base", "BaseRenderer")
_TEMPLATE = "chat_template chat_template_content_format trust_request_chat_template"
_RELOAD = "reload_weights ... *args **kwargs weights_iterator weights_path is_checkpoint_format"
_GENERATE = f"async generate prompt sampling_params ... request_id {ASYNC_REQUEST_OPTIONS}"
_NEW_WEIGHTS = "worker.weights:note_load"


def _offline(module: str) -> list[Seam]:
    owner = (module, "OfflineInferenceMixin")
    method = "_render_and_add_requests prompts params ... lora_requests priorities"
    return [
        Seam(*owner, {method: "frontend.admit:admit_call"}),
        Seam(*owner, {method: "frontend.self_check:before_call"}, uses="llm_engine"),
    ]


# Each is one thing that has changed: its seams, by the first release that has them in that form.
_CHANGES: tuple[dict[tuple[int, ...], list[Seam]], ...] = (
    {
        OLDEST: _offline("vllm.entrypoints.offline_utils"),
        (0, 32): _offline("vllm.entrypoints.common.offline"),
    },
    {
        OLDEST: [Seam(*_CACHE, {"get_computed_blocks request": "compat.versions:shorten_lookup"})],
        (0, 33): [
            Seam(
                *_CACHE,
                {
                    "get_computed_blocks request "
                    "max_cache_hit_length": "compat.versions:limit_lookup"
                },
            )
        ],
        (0, 34): [
            Seam(
                "vllm.v1.request",
                "Request",
                {"get_prefix_cache_hit_limit": "worker.selection:limit_cache_hit"},
            )
        ],
    },
    {
        OLDEST: [],
        (0, 34): [
            Seam(
                "vllm.v1.worker.gpu.model_states.interface",
                "ModelState",
                uses="compute_sample_logits",
            ),
            Seam(*RUNNER, uses="model_state"),
        ],
    },
    {
        OLDEST: [
            Seam(*RUNNER, {_RELOAD: _NEW_WEIGHTS}),
            Seam("vllm.v1.worker.gpu_worker", "Worker", {"finish_weight_update ...": _NEW_WEIGHTS}),
        ],
        (0, 35): [Seam(*RUNNER, {"on_target_weights_replaced ...": _NEW_WEIGHTS})],
    },
    {
        OLDEST: [
            Seam(
                "vllm.v1.engine.async_llm",
                "AsyncLLM",
                {_GENERATE: "compat.versions:keep_error"},
            )
        ],
        (0, 33): [
            Seam("vllm.v1.engine", "EngineCoreOutput", uses="error"),
            Seam("vllm.outputs", "RequestError"),
        ],
    },
    {
        OLDEST: [
            Seam(*_RENDERER, uses="mm_processor_cache"),
            Seam("vllm.multimodal.cache.lru", "", mentions="invalidate("),
        ],
        (0, 33): [Seam(*_RENDERER, uses="queue_mm_cache_invalidations")],
    },
    {
        OLDEST: [],
        (0, 32): [Seam(*TOKEN_REQUEST, uses="output_mode")],
        (0, 33): [Seam(*TOKEN_REQUEST, uses="output_mode parse_context")],
    },
    {
        OLDEST: [Seam("vllm.renderers.online_renderer", "OnlineRenderer", uses=_TEMPLATE)],
        (0, 36): [
            Seam(*_RENDERER, uses="chat_template_config"),
            Seam("vllm.renderers.types", "ChatTemplateConfig", uses=_TEMPLATE),
        ],
    },
    {
        OLDEST: [],
        (0, 36): [Seam("vllm.v1.worker.gpu.async_utils", "AsyncKVChecksumOutput", uses="output")],
    },
    {
        OLDEST: [],
        # The key of a model's own configuration by which it skips layers for prompt tokens.
        (0, 32): [
            Seam("vllm.models.deepseek_v41.nvidia.model", "", mentions="config.kv_source_layer_ids")
        ],
    },
)


@functools.cache
def installed() -> tuple[int, ...]:
    """A build from source that has no release's number counts as the newest."""
    numbers = tuple(map(int, re.findall(r"\d+", _version())[:2]))
    return numbers if numbers > (0, 1) else NEWEST


def is_tested() -> bool:
    """A nightly build is not. A label such as "+cu129" changes no Python."""
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\.post\d+)?(\+(cpu|cu\d+|rocm\d+))?", _version())
    return release is not None and release[1] in TESTED.split()


def has_known_seams() -> bool:
    """Our tests survey the first release of each series, and not its later patches."""
    return is_tested() and _version().partition("+")[0].endswith(".0")


@functools.cache
def _version() -> str:
    return importlib.metadata.version("vllm")


def seams(release: tuple[int, ...] | None = None) -> list[Seam]:
    """Returns the seams of this release, which is by default the installed one."""
    release = max(release or installed(), OLDEST)
    own = (forms[max(since for since in forms if since <= release)] for forms in _CHANGES)
    return [*(seam for each in own for seam in each), *SHARED, *READS]


class _Shortened:
    """A request that seems to have fewer tokens."""

    def __init__(self, request: Any, num_tokens: int) -> None:
        self._request, self.num_tokens = request, num_tokens

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)


def shorten_lookup(lookup: Callable[..., Any], manager: Any, request: Any) -> Any:
    """Before 0.33, a lookup takes no limit. It leaves out the request's last token."""
    limit = limit_cache_hit(lambda _: None, request)
    is_limited = limit is not None and limit < request.num_tokens - 1
    return lookup(manager, _Shortened(request, (limit or 0) + 1) if is_limited else request)


def limit_lookup(
    lookup: Callable[..., Any], manager: Any, request: Any, max_cache_hit_length: int | None = None
) -> Any:
    """Before 0.34, a request has no limit of its own on its cache hit."""
    usual = request.num_tokens - 1 if max_cache_hit_length is None else max_cache_hit_length
    return lookup(manager, request, limit_cache_hit(lambda _: usual, request))


def error_fields(state: Any, message: str) -> dict[str, Any]:
    """The fields by which an engine's output makes `AsyncLLM` raise. Before 0.33 there are none,
    and the error goes straight to the request's reader.
    """
    if installed() >= (0, 33):
        from vllm.outputs import RequestError

        return {"error": RequestError("logits_error", message)}
    from vllm.exceptions import GenerationError

    if state.queue is not None:
        state.queue.put(GenerationError(message))
    return {}


def keep_error(
    generate: Callable[..., Any],
    engine: Any,
    prompt: Any,
    sampling_params: Any,
    *args: Any,
    **kw: Any,
) -> Any:
    """Before 0.33, `AsyncLLM` would replace that error with one that has no text."""
    outputs = generate(engine, prompt, sampling_params, *args, **kw)
    return outputs if extra_args(sampling_params).get("logits") is None else _unwrapping(outputs)


async def _unwrapping(outputs: Any) -> AsyncGenerator[Any, None]:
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
    """0.31's token route has no modes."""
    return getattr(token_request, "output_mode", None)


def sample_logits_method(runner: Any) -> tuple[Any, str]:
    """The object and the method from which the runner's `sample` gets its raw logits."""
    if installed() < (0, 34):
        return runner.model, "compute_logits"
    return runner.model_state, "compute_sample_logits"


def async_output_in(output: Any) -> Any:
    """From 0.36, `enable_kv_checksum` puts a wrapper around the step's `AsyncOutput`."""
    return getattr(output, "output", output)


def uses_older_runner(config: Any) -> bool:
    """Before 0.34, vLLM still has its first model runner, which we do not wrap."""
    return not getattr(config, "use_v2_model_runner", True)


def lora_adapts_head_by_default(lora_config: Any) -> bool:
    """Before 0.35 it always does."""
    return getattr(lora_config, "enable_embedding_modules", True)


def kv_cache_specs(runner: Any) -> list[Any]:
    if installed() < (0, 35):
        return list(runner.get_kv_cache_spec().values())
    return [layer.spec for layer in runner.get_kv_cache_layer_configs().values()]


def chosen_tokenize_limit(args: Any) -> int | None:
    """The limit on `/tokenize`, if the server's operator has set one. Before 0.34 there is none."""
    from vllm import envs

    flag = getattr(args, "max_tokenize_tokens", None)
    limit = getattr(envs, "VLLM_MAX_TOKENIZE_TOKENS", None) if flag is None else flag
    return limit if limit is not None and limit > 0 else None


def template_settings(route: Any) -> Any:
    """Returns what holds a chat route's template. From 0.36 that belongs to its renderer."""
    return route if installed() < (0, 36) else route.renderer.chat_template_config


def copy_chat_route(route: Any, renderer: Any) -> Any:
    """Returns a route that uses this renderer, and whose `template_settings` are its own."""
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
