"""Admission, in the front process: turns an ask into a spec, or refuses it before it runs.

A caller that has many prompts builds their specs first, checks them together, and passes each on
in place of the ask. So every spec is built once.
"""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from vllm_logits.checks import OptionError
from vllm_logits.plugin import legacy
from vllm_logits.plugin.compat import versions
from vllm_logits.plugin.errors import refusal
from vllm_logits.plugin.frontend import support
from vllm_logits.plugin.ipc import mailbox
from vllm_logits.protocol.errors import Code
from vllm_logits.request import cost
from vllm_logits.request.columns import Column, HeadShape
from vllm_logits.request.options import LogitsParams, View, parse_params, views_of
from vllm_logits.request.settings import Settings
from vllm_logits.request.spec import (
    STAMP,
    Destination,
    Part,
    Spec,
    ViewSpec,
    extra_args,
    prompt_positions,
)

ONLY_OUR_ROUTES = (
    "is available only as a top-level field of /v1/completions, /v1/chat/completions and "
    "/inference/v1/generate, from vllm serve. Send the request there."
)

# Set while serving HTTP. It tells whether the body has a `"logits"` that no handler has claimed.
unclaimed_field: ContextVar[Callable[[], bool] | None] = ContextVar("unclaimed_field", default=None)


def admit_call(
    add_requests: Callable[..., Any],
    llm: Any,
    prompts: Iterable[Any],
    params: Sequence[Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`LLM` starts each prompt as it adds it, and keeps all results: check the whole call first."""
    if not any(map(asks, params)):
        return add_requests(llm, prompts, params, *args, **kwargs)
    config, rendered, admitted = llm.llm_engine.vllm_config, list[Any](), list(params)
    asked, maker = [], SpecMaker(config)
    with refusing(llm.llm_engine.renderer, rendered):
        for index, prompt in enumerate(prompts):
            rendered.append(prompt)
            if asks(own := params[index]):
                spec = maker.make(own, prompt_length(prompt))
                admitted[index] = with_spec(own, spec)
                asked.append((spec, own.n))
        check_host_memory(asked, config)
    return add_requests(llm, iter(rendered), admitted, *args, **kwargs)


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
    if (is_unclaimed := unclaimed_field.get()) is not None and is_unclaimed():
        with refusing(processor.renderer, [prompt]):
            raise OptionError("logits", ONLY_OUR_ROUTES)
    if not asks(params) and STAMP not in extra_args(params):
        return process_inputs(processor, request_id, prompt, params, *args, **kwargs)

    plain = copy.copy(params)
    plain.extra_args = {k: v for k, v in extra_args(params).items() if k not in ("logits", STAMP)}
    request = process_inputs(processor, request_id, prompt, plain, *args, **kwargs)
    if asks(params):
        config, spec = processor.vllm_config, extra_args(params).get("logits")
        with refusing(processor.renderer, [prompt]):
            support.check_request(request)
            if not isinstance(spec, Spec):
                tokens = request.prompt_token_ids or request.prompt_embeds
                spec = SpecMaker(config).make(params, len(tokens))
                check_host_memory([(spec, params.n)], config)
            if spec.first_prompt_position is not None:
                support.check_media(request, config)
        spec.stamp(request.sampling_params)
        # A block that a connector is loading counts as cached, and may turn out to be invalid.
        if spec.first_prompt_position is not None and config.kv_transfer_config is not None:
            request.sampling_params.skip_reading_prefix_cache = True
    return request


class SpecMaker:
    """Makes the specs of one call. vLLM's configuration is slow to read, so it is read once.

    Args:
        check_caller: Refuses a view that the engine allows, but not to this caller.
    """

    def __init__(
        self,
        config: Any,
        destination: Destination = "python",
        settings: Settings | None = None,
        check_caller: Callable[[View, Settings], None] | None = None,
    ) -> None:
        model = config.model_config
        self._config, self._destination = config, destination
        self._settings, self._check_caller = settings or Settings.of(config), check_caller
        self._max_model_len, self._vocab_size = model.max_model_len, model.get_vocab_size()
        hidden = Column(model.dtype, (model.get_hidden_size(),))
        self._raw = HeadShape(hidden, Column(model.head_dtype, (self._vocab_size,)))
        # The sampler works in float32.
        self._processed = HeadShape(hidden, Column(torch.float32, (self._vocab_size,)))
        self._mailbox = mailbox.own().address
        self._supported: set[tuple[Any, ...]] = set()

    def make(self, params: Any, prompt_len: int, ask: LogitsParams | None = None) -> Spec:
        """Checks an ask, by default that of `params`, against its prompt and the engine."""
        ask = ask or _read_ask(params)
        if not self._settings.allowed_views:
            raise OptionError("logits", "is turned off on this engine: its allowed_views is empty.")
        room = max(1, self._max_model_len - prompt_len)
        generated = range(min(params.max_tokens or room, room))
        views = [(part, part, part, view) for part, view in views_of(ask).items()]
        parts = {}
        for name, source, option, view in views + legacy.views(ask, params, _is_offline()):
            try:
                self._settings.check_view(view)
                if self._check_caller is not None:
                    self._check_caller(view, self._settings)
                positions = prompt_positions(view, prompt_len) if source == "prompt" else generated
                resolved = ViewSpec.of(view, positions, self._vocab_size)
            except OptionError as error:
                raise error.under(f"logits.{option}") from None
            head = self._processed if source == "processed" else self._raw
            parts[name] = Part(source, option, resolved, head)
        spec = Spec(parts, prompt_len, self._destination, self._mailbox)
        if (kind := tuple(parts)) not in self._supported:
            support.check_engine(spec, self._config)
            self._supported.add(kind)
        support.check_params(spec, params)
        return spec


def with_spec(params: Any, spec: Spec) -> Any:
    """A copy of the params, which `admit_request` lets through as already checked."""
    params = copy.copy(params)
    params.extra_args = {**extra_args(params), "logits": spec}
    return params


def costs(asked: cost.Asked) -> list[cost.Cost]:
    return cost.costs(asked) + legacy.costs(asked)


def check_host_memory(asked: cost.Asked, config: Any) -> None:
    cost.check_host_memory(costs(asked), config.scheduler_config.max_num_batched_tokens)


def child_params(get_child_info: Callable[..., Any], parent: Any, index: int) -> Any:
    """With n > 1 each choice is a request of its own, and all start from the same params."""
    request_id, params = get_child_info(parent, index)
    if index and (spec := Spec.read(params)):
        params = copy.copy(params)
        spec.for_choice(index).stamp(params)
    return request_id, params


def start_front(
    init: Callable[..., None], processor: Any, vllm_config: Any, *args: Any, **kwargs: Any
) -> None:
    """An engine builds this before it loads the model, so a wrong setting fails at once."""
    Settings.of(vllm_config)
    processor._logits_mailbox = mailbox.own()
    init(processor, vllm_config, *args, **kwargs)


def asks(params: Any) -> bool:
    """Whether params that have not been admitted yet ask for logits."""
    given = extra_args(params).get("logits") is not None
    return given or (legacy.is_default_for(params) and _is_offline())


def field_asks(http_request: Any) -> bool:
    return (getattr(http_request, "model_extra", None) or {}).get("logits") is not None


def prompt_length(rendered: Any) -> int:
    prompt = rendered.get("decoder_prompt", rendered)
    return len(prompt.get("prompt_token_ids") or prompt.get("prompt_embeds", ()))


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
                    versions.forget_media(renderer, hashes)
        if isinstance(error, OptionError):
            code = Code.SHORT_OF_MEMORY if isinstance(error, cost.ShortOfMemory) else None
            raise refusal(str(error), error.option, code) from None
        raise


def _read_ask(params: Any) -> LogitsParams:
    if (given := extra_args(params).get("logits")) is None:
        return LogitsParams()
    # Some routes forward a client's `extra_args`. That would bypass the HTTP limits, and their
    # replies have no place for logits.
    if not _is_offline() and not isinstance(given, LogitsParams):
        raise OptionError("logits", ONLY_OUR_ROUTES)
    return parse_params(given)


def _is_offline() -> bool:
    return unclaimed_field.get() is None
