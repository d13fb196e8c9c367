"""Admission: turns a request's logits options into a `Spec`, or refuses it before it runs.

A caller that has many prompts builds their specs first, checks them together, and passes each on
in place of the options. So every spec is built once.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from vllm_logits.checks import OptionError
from vllm_logits.plugin import legacy, offered_layers
from vllm_logits.plugin.compat import versions
from vllm_logits.plugin.compat.patching import Original
from vllm_logits.plugin.errors import refusal
from vllm_logits.plugin.frontend import support
from vllm_logits.plugin.ipc import mailbox
from vllm_logits.protocol.errors import Code
from vllm_logits.request import cost
from vllm_logits.request.columns import HeadShape
from vllm_logits.request.id_lists import checking_once
from vllm_logits.request.options import LogitsParams, View, parse_params, views_of, with_layers_of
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
from vllm_logits.tokens import media

ONLY_OUR_ROUTES = (
    "is available only as a top-level field of /v1/completions, /v1/chat/completions and "
    "/inference/v1/generate, from vllm serve. Send the request there."
)

# A server sets this for each request. The function returns whether the body has a `"logits"` field
# that none of our handlers serves. Offline, the value is None.
unhandled_field: ContextVar[Callable[[], bool] | None] = ContextVar("unhandled_field", default=None)


def admit_call(
    add: Original, llm: Any, prompts: Iterable[Any], params: Sequence[Any], *args: Any, **kw: Any
) -> Any:
    """Checks all of a call first, since `LLM` starts each prompt at once and keeps every result."""
    if not any(map(wants_logits, params)):
        return add(llm, prompts, params, *args, **kw)
    config, rendered, admitted = llm.llm_engine.vllm_config, list[Any](), list(params)
    specs, maker = [], SpecMaker(config)
    with refusing(llm.llm_engine.renderer, rendered), checking_once():
        for index, prompt in enumerate(prompts):
            rendered.append(prompt)
            if wants_logits(own := params[index]):
                spec = maker.make_or_reuse(own, prompt_length(prompt))
                admitted[index] = with_spec(own, spec)
                specs.append((spec, own.n))
        check_host_memory(specs, config)
    return add(llm, iter(rendered), admitted, *args, **kw)


def admit_request(
    run: Original, processor: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kw: Any
) -> Any:
    """Stores the spec in the request. vLLM builds every request in `process_inputs`."""
    if (is_unhandled := unhandled_field.get()) is not None and is_unhandled():
        with refusing(processor.renderer, [prompt]):
            raise OptionError("logits", ONLY_OUR_ROUTES)
    if not (is_wanted := wants_logits(params)) and STAMP not in extra_args(params):
        return run(processor, request_id, prompt, params, *args, **kw)

    plain = copy.copy(params)
    plain.extra_args = {k: v for k, v in extra_args(params).items() if k not in ("logits", STAMP)}
    request = run(processor, request_id, prompt, plain, *args, **kw)
    if is_wanted:
        config, spec = processor.vllm_config, extra_args(params).get("logits")
        with refusing(processor.renderer, [prompt]):
            support.check_request(request)
            if not isinstance(spec, Spec):
                tokens = request.prompt_token_ids or request.prompt_embeds
                if "_logits_maker" not in vars(processor):
                    processor._logits_maker = SpecMaker(config)
                spec = processor._logits_maker.make(params, len(tokens))
                check_host_memory([(spec, params.n)], config)
            support.check_lens(spec, config, processor._logits_lens_problem)
            if spec.first_prompt_position is not None:
                support.check_media(request, processor._logits_placeholders)
        spec.stamp(request.sampling_params)
        # A block that a KV connector is loading counts as cached, but may turn out to be invalid.
        if spec.first_prompt_position is not None and config.kv_transfer_config is not None:
            request.sampling_params.skip_reading_prefix_cache = True
    return request


class SpecMaker:
    """Makes specs for one engine. vLLM's configuration is slow to read, so it is read once.

    Args:
        check_caller: Raises for a view that the engine allows, but that this caller may not have.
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
        sizes = model.get_hidden_size(), self._vocab_size
        self._raw = HeadShape.of(*sizes, model.dtype, model.head_dtype)
        self._processed = HeadShape.of(*sizes, model.dtype, torch.float32)  # Sampling uses float32.
        self._mailbox, self._layers = mailbox.local().address, offered_layers.of(config)
        self._supported: set[tuple[Any, ...]] = set()
        # This maps (the options' id, prompt length, max_tokens) to the options and their spec.
        # Holding the options keeps their id from being reused.
        self._made: dict[tuple[int, int, int | None], tuple[Any, Spec]] = {}

    def make_or_reuse(
        self, params: Any, prompt_len: int, options: LogitsParams | None = None
    ) -> Spec:
        """Does what `make` does, for the prompts of one call, whose options cannot change.

        They mostly share their options, and short prompts often have the same length too.
        """
        if params.prompt_logprobs is not None:  # The legacy layout depends on more of the params.
            return self.make(params, prompt_len, options)
        given = options or extra_args(params).get("logits")
        if made := self._made.get(key := (id(given), prompt_len, params.max_tokens)):
            support.check_params(made[1], params)
            return made[1]
        spec = self.make(params, prompt_len, options)
        # A view that draws samples gets a new seed for each request.
        if not any(part.view.wanted.sample for part in spec.parts.values()):
            self._made[key] = given, spec
        return spec

    def make(self, params: Any, prompt_len: int, options: LogitsParams | None = None) -> Spec:
        """Validates logits options, by default those in `params`, for this prompt and engine."""
        options = options or _read_options(params)
        if not self._settings.allowed_views:
            raise OptionError("logits", "is turned off on this engine: its allowed_views is empty.")
        room = max(1, self._max_model_len - prompt_len)
        generated = range(min(params.max_tokens or room, room))
        views = [(part, part, part, view) for part, view in views_of(options).items()]
        parts = {}
        for name, source, option, view in views + legacy.views(options, params, _is_offline()):
            try:
                self._settings.check_view(view)
                if self._check_caller is not None:
                    self._check_caller(view, self._settings)
                positions = prompt_positions(view, prompt_len) if source == "prompt" else generated
                resolved = ViewSpec.of(
                    with_layers_of(view, self._layers), positions, self._vocab_size
                )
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
    """Returns a copy of the params with this spec, which `admit_request` need not build again."""
    params = copy.copy(params)
    params.extra_args = {**extra_args(params), "logits": spec}
    return params


def costs(specs: cost.Specs) -> list[cost.Cost]:
    return cost.costs(specs) + legacy.costs(specs)


def check_host_memory(specs: cost.Specs, config: Any) -> None:
    cost.check_host_memory(costs(specs), config.scheduler_config.max_num_batched_tokens)


def child_params(get_child_info: Original, parent: Any, index: int) -> Any:
    """Gives each choice its own spec. With n > 1, vLLM runs each choice as a request."""
    request_id, params = get_child_info(parent, index)
    if index and (spec := Spec.read(params)):
        params = copy.copy(params)
        spec.for_choice(index).stamp(params)
    return request_id, params


def init_processor(init: Original, processor: Any, vllm_config: Any, *args: Any, **kw: Any) -> None:
    """Validates our settings. vLLM builds its `InputProcessor` before it loads the model."""
    offered_layers.check_engine(vllm_config)
    processor._logits_lens_problem = None  # `self_check.py` asks the workers for it.
    processor._logits_placeholders = media.placeholder_ids(vllm_config.model_config.hf_config)
    processor._logits_mailbox = mailbox.local()  # This reference keeps the mailbox open.
    init(processor, vllm_config, *args, **kw)


def wants_logits(params: Any) -> bool:
    """Returns whether sampling params that have not been admitted yet request logits."""
    given = extra_args(params).get("logits") is not None
    return given or (legacy.is_default_for(params) and _is_offline())


def field_wants_logits(http_request: Any) -> bool:
    return (getattr(http_request, "model_extra", None) or {}).get("logits") is not None


def prompt_length(rendered: Any) -> int:
    prompt = rendered.get("decoder_prompt", rendered)
    return len(prompt.get("prompt_token_ids") or prompt.get("prompt_embeds", ()))


@dataclass(slots=True)
class refusing:  # It is a class, since `contextlib.contextmanager` is slow for each prompt.
    """Turns an `OptionError` about these rendered prompts into the error that vLLM expects."""

    renderer: Any
    prompts: list[Any]

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, Exception):
            return
        # Rendering marked these prompts' images as sent to the engine, but they never will be.
        for prompt in self.prompts:
            if isinstance(prompt, dict):
                for hashes in prompt.get("mm_hashes", {}).values():
                    versions.forget_media(self.renderer, hashes)
        if isinstance(error, OptionError):
            code = Code.SHORT_OF_MEMORY if isinstance(error, cost.ShortOfMemory) else None
            raise refusal(str(error), error.option, code) from None


def _read_options(params: Any) -> LogitsParams:
    if (given := extra_args(params).get("logits")) is None:
        return LogitsParams()
    # Some routes forward a client's `extra_args`. That would bypass the HTTP limits, and their
    # replies have no place for logits.
    if not _is_offline() and not isinstance(given, LogitsParams):
        raise OptionError("logits", ONLY_OUR_ROUTES)
    return parse_params(given)


def _is_offline() -> bool:
    return unhandled_field.get() is None
