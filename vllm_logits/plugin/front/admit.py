"""Admission, in the front process. Whatever can be refused is refused here, before it runs."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from vllm_logits.params import PARTS, LogitsParams, OptionError, View, parse_params
from vllm_logits.plugin import legacy
from vllm_logits.plugin.errors import refusal
from vllm_logits.plugin.front import budget, support
from vllm_logits.plugin.front.settings import Settings
from vllm_logits.plugin.spec import (
    ONLY_TWO_ROUTES,
    STAMP,
    Spec,
    StreamedParams,
    asks,
    extra_args,
    legacy_by_default,
    serving_http,
)
from vllm_logits.views import check_vocabulary, fix_seed


def admit_request(
    process_inputs: Callable[..., Any],
    processor: Any,
    request_id: str,
    prompt: Any,
    params: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Every request passes through `process_inputs`, which returns its own copy of the params."""
    if not asks(params) and STAMP not in extra_args(params):
        return process_inputs(processor, request_id, prompt, params, *args, **kwargs)

    plain = copy.copy(params)
    plain.extra_args = {k: v for k, v in extra_args(params).items() if k not in ("logits", STAMP)}
    request = process_inputs(processor, request_id, prompt, plain, *args, **kwargs)
    if asks(params):
        with refusing(processor.renderer, [prompt]):
            tokens = request.prompt_token_ids or request.prompt_embeds
            spec = make_spec(params, len(tokens), processor.vllm_config)
            support.check_request(request)
            budget.check_host_memory([(spec, params.n)], processor.vllm_config)
        spec.stamp(request.sampling_params)
        # A block that a connector is loading counts as cached, and may turn out to be invalid.
        if spec.has_prompt_rows and processor.vllm_config.kv_transfer_config is not None:
            request.sampling_params.skip_reading_prefix_cache = True
    return request


def admit_call(
    add_requests: Callable[..., Any],
    llm: Any,
    prompts: Iterable[Any],
    params: Sequence[Any],
    **kwargs: Any,
) -> Any:
    """`LLM` starts each prompt as it adds it, and keeps all results: check the whole call first."""
    if any(map(asks, params)):
        config, rendered = llm.llm_engine.vllm_config, list[Any]()
        with refusing(llm.llm_engine.renderer, rendered):
            specs = []
            for prompt, own in zip(prompts, params, strict=False):
                rendered.append(prompt)
                if asks(own):
                    specs.append((spec_for(prompt, own, config), own.n))
            budget.check_host_memory(specs, config)
        prompts = iter(rendered)
    return add_requests(llm, prompts, params, **kwargs)


def child_params(get_child_info: Callable[..., Any], parent: Any, index: int) -> Any:
    """With n > 1 each child is a request of its own. Only the first computes prompt rows."""
    request_id, params = get_child_info(parent, index)
    if index and (spec := Spec.read(params)):
        params = copy.copy(params)  # vLLM may hand the same object to every child
        spec.without_prompt().stamp(params)
    return request_id, params


def check_settings(
    init: Callable[..., None], processor: Any, vllm_config: Any, *args: Any, **kwargs: Any
) -> None:
    """An engine builds this before it loads the model, so a wrong setting fails at once."""
    Settings.of(vllm_config)
    init(processor, vllm_config, *args, **kwargs)


def spec_for(rendered_prompt: Any, params: Any, config: Any) -> Spec:
    from vllm.renderers.inputs.preprocess import extract_prompt_len

    return make_spec(params, extract_prompt_len(config.model_config, rendered_prompt), config)


def make_spec(params: Any, prompt_len: int, config: Any) -> Spec:
    """Check a request's options against its prompt, the model and the engine."""
    asked = _read_options(params)
    model, settings = config.model_config, Settings.of(config)
    if not settings.allowed_views:
        raise OptionError("logits", "is turned off on this engine: its allowed_views is empty.")
    views = {part: view for part in PARTS if (view := getattr(asked, part)) is not None}
    legacy_part = None
    if asked.in_prompt_logprobs or legacy_by_default(params):
        legacy.check(params)
        legacy_part = "prompt" if views.get("prompt", legacy.VIEW) == legacy.VIEW else "legacy"
        views[legacy_part] = legacy.VIEW
    for part, view in views.items():
        try:
            settings.check_view(view)
            check_vocabulary(view, model.get_vocab_size())
            views[part] = fix_seed(_count_from_front(view, prompt_len))
        except OptionError as error:
            name = "in_prompt_logprobs" if part == legacy_part else part
            raise error.under(f"logits.{name}") from None
    room = max(1, model.max_model_len - prompt_len)
    spec = Spec(
        views,
        prompt_len,
        max_tokens=min(params.max_tokens or room, room),
        vocab_size=model.get_vocab_size(),
        dtype=model.head_dtype,
        hidden_size=model.get_hidden_size(),
        hidden_dtype=model.dtype,
        legacy_part=legacy_part,
        # A pooled row is sent once, rather than once for each step.
        stream_prompt=isinstance(asked, StreamedParams)
        and not views.get("prompt", View()).max_pool,
    )
    support.check_engine(spec, params, config)
    return spec


def _read_options(params: Any) -> LogitsParams:
    if (given := extra_args(params).get("logits")) is None:
        return LogitsParams()
    # Some routes pass on a client's `extra_args`. They would skip the limits, and return nothing.
    if serving_http.get() and not isinstance(given, LogitsParams):
        raise OptionError("logits", ONLY_TWO_ROUTES)
    return parse_params(given)


def _count_from_front(view: View, prompt_len: int) -> View:
    if view.start and view.start >= prompt_len:
        raise OptionError(
            "start",
            f"is {view.start}, but the prompt's positions end at {prompt_len - 1}. "
            "Lower it; -1 is the last position of any prompt.",
        )
    if view.start < 0:
        return dataclasses.replace(view, start=max(0, prompt_len + view.start))
    return view


@contextlib.contextmanager
def refusing(renderer: Any, prompts: list[Any]) -> Iterator[None]:
    """Turns an `OptionError` about these rendered prompts into the error that vLLM expects."""
    try:
        yield
    except Exception as error:
        # Rendering noted these prompts' images as sent. The next request must send them itself.
        for prompt in prompts:
            if isinstance(prompt, dict):
                for hashes in prompt.get("mm_hashes", {}).values():
                    renderer.queue_mm_cache_invalidations(hashes)
        if isinstance(error, OptionError):
            raise refusal(str(error), error.option) from None
        raise
