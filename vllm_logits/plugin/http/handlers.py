"""Wraps vLLM's handlers, to run a request for logits with an interceptor in place of the engine."""

import copy
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from vllm_logits.checks import OptionError
from vllm_logits.plugin import legacy
from vllm_logits.plugin.compat import versions
from vllm_logits.plugin.errors import refusal
from vllm_logits.plugin.frontend.admit import ONLY_OUR_ROUTES, field_wants_logits
from vllm_logits.plugin.http import reply, trust
from vllm_logits.plugin.http.guard import GUARD_KEY
from vllm_logits.plugin.http.interceptor import Interceptor, LogitsInterceptor
from vllm_logits.plugin.http.options import HttpOptions
from vllm_logits.plugin.http.writer import WRITER_KEY
from vllm_logits.plugin.serving.limits import Refused
from vllm_logits.plugin.serving.metrics import metrics
from vllm_logits.request.settings import Settings
from vllm_logits.request.spec import too_long_message

Create = Callable[..., Awaitable[Any]]


async def serve(create: Create, handler: Any, request: Any, raw_request: Any = None) -> Any:
    """Wraps the completion and chat handlers, which routes such as `/invocations` also call."""
    settings = Settings.of(handler.engine_client.vllm_config)
    # The Anthropic and Cohere routes reuse the chat handler, but their replies cannot hold ids.
    wants_ids = request.return_token_ids or (
        settings.always_return_token_ids and ".openai." in type(handler).__module__
    )
    wants_logits = field_wants_logits(request) or legacy.is_default_for(request)
    # Some routes drop the field on the way here. Admission would refuse it, but with a traceback.
    if not wants_logits and _has_unhandled_field(raw_request):
        return handler.create_error_response(refusal(f"logits {ONLY_OUR_ROUTES}"))
    if not (wants_logits or wants_ids):
        return await create(handler, request, raw_request)

    handler, request = copy.copy(handler), request.model_copy()
    is_chat = "messages" in vars(request)
    hides_reasoning = is_chat and handler.parser_cls is not None and not request.include_reasoning
    # In a completion this flag also drops echoed text, which `always_return_token_ids` must keep.
    if wants_ids and (is_chat or not request.echo):
        request.return_token_ids = True

    async def run() -> Any:
        response = await create(handler, request, raw_request)
        if wants_ids and hasattr(response, "choices") and not request.use_beam_search:
            reply.add_token_ids(response, handler.engine_client.outputs, hides_reasoning)
        return response

    if not wants_logits:
        handler.engine_client = Interceptor(handler.engine_client)
        return await run()
    if not is_chat and _reports_details(handler):
        handler.request_output_to_completion_response = functools.partial(
            reply.with_each_prompts_usage, handler.request_output_to_completion_response
        )
    given = request.model_extra.pop("logits", None)
    return await _serve_with_logits(run, handler, request, raw_request, given, hides_reasoning)


async def serve_tokens(create: Create, handler: Any, request: Any, raw_request: Any = None) -> Any:
    """Wraps the token route's handler. Its `request` drops unknown fields, so we read the body."""
    if not _has_unhandled_field(raw_request):
        return await create(handler, request, raw_request)
    handler, given = copy.copy(handler), (await raw_request.json())["logits"]
    context = request.parse_context if versions.output_mode(request) == "derender" else None
    hides_reasoning = context is not None and not context.include_reasoning
    run = functools.partial(create, handler, request, raw_request)
    return await _serve_with_logits(run, handler, request, raw_request, given, hides_reasoning)


async def _serve_with_logits(
    run: Callable[[], Awaitable[Any]],
    handler: Any,
    request: Any,
    raw_request: Any,
    given: Any,
    hides_reasoning: bool,
) -> Any:
    """Serves the logits options `given`. `run` calls `handler`, this request's copy of vLLM's."""
    try:
        if raw_request is None or (writer := raw_request.scope.get(WRITER_KEY)) is None:
            raise OptionError("logits", ONLY_OUR_ROUTES)
        raw_request.scope[GUARD_KEY].dismiss()
        is_trusted = trust.is_trusted(raw_request)
        options = HttpOptions(given, request, hides_reasoning)
        engine = LogitsInterceptor(handler.engine_client, writer, options, is_trusted)
        handler.engine_client = engine
        writer.begin(options.encoding, Settings.of(engine.vllm_config).stall_timeout_seconds)
        response = await run()
        if reply.is_whole(response):
            return reply.defer_body(engine, response)
        if not hasattr(response, "error"):
            engine.admit()  # A stream that has begun could no longer answer with an error status.
        return response
    except Exception as error:
        if (response := _error_response(handler, error)) is None:
            raise
        return response


def _error_response(handler: Any, error: Exception) -> Any:
    """Counts a refusal and returns its response. Returns None if the error is not about logits."""
    if isinstance(error, Refused):
        metrics().refusals[error.reason].inc()
        status = error.status
        return handler.create_error_response(str(error), status.phrase, status, "logits")
    if isinstance(error, OptionError):
        error = refusal(str(error), error.option)
    parameter = str(getattr(error, "parameter", ""))
    # If a prompt fills the context, newer vLLMs lower `max_tokens` to 0 and then blame that option.
    blamed, length = (parameter, getattr(error, "value", None)), handler.model_config.max_model_len
    if blamed in (("max_tokens", 0), ("input_tokens", length)):
        error = refusal(f"The prompt {too_long_message(length)}", "prompt")
    elif not parameter.startswith("logits"):
        return None
    metrics().refusals["invalid"].inc()
    return handler.create_error_response(error)


def _has_unhandled_field(raw_request: Any) -> bool:
    guard = None if raw_request is None else raw_request.scope.get(GUARD_KEY)
    return guard is not None and guard.has_unhandled_field()


def _reports_details(handler: Any) -> bool:
    """Returns whether replies have statistics of a prompt that a client cannot count for itself."""
    speculates = handler.engine_client.vllm_config.speculative_config is not None
    return speculates or handler.enable_prompt_tokens_details or handler.enable_per_request_metrics
