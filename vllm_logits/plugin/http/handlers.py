"""Reads `"logits"` from a request, and runs vLLM's handler with a tee in place of the engine."""

import copy
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from vllm_logits.checks import OptionError
from vllm_logits.plugin import legacy
from vllm_logits.plugin.compat import versions
from vllm_logits.plugin.errors import refusal
from vllm_logits.plugin.frontend.admit import ONLY_OUR_ROUTES, field_asks
from vllm_logits.plugin.http import reply
from vllm_logits.plugin.http.ask import Ask
from vllm_logits.plugin.http.field import FIELD_KEY
from vllm_logits.plugin.http.tee import LogitsTee, Tee
from vllm_logits.plugin.http.writer import WRITER_KEY
from vllm_logits.plugin.serving import access
from vllm_logits.plugin.serving.limits import Refused
from vllm_logits.plugin.serving.metrics import metrics
from vllm_logits.request.settings import Settings
from vllm_logits.request.spec import no_room

Create = Callable[..., Awaitable[Any]]


async def serve(create: Create, handler: Any, request: Any, raw_request: Any = None) -> Any:
    """Every route that completes or chats, `/invocations` included, comes through here."""
    settings = Settings.of(handler.engine_client.vllm_config)
    # Anthropic's and Cohere's routes reuse the chat handler, but have no place for ids.
    wants_ids = request.return_token_ids or (
        settings.always_return_token_ids and ".openai." in type(handler).__module__
    )
    asks = field_asks(request) or legacy.is_default_for(request)
    # Such a route has dropped the field. The engine would refuse too, but log a traceback.
    if not asks and _has_unclaimed_field(raw_request):
        return handler.create_error_response(refusal(f"logits {ONLY_OUR_ROUTES}"))
    if not (asks or wants_ids):
        return await create(handler, request, raw_request)

    handler, request = copy.copy(handler), request.model_copy()
    is_chat = hasattr(request, "messages")
    hides_reasoning = is_chat and handler.parser_cls is not None and not request.include_reasoning
    # In a completion the flag also drops the echoed text, which the setting must not do.
    if wants_ids and (is_chat or not request.echo):
        request.return_token_ids = True

    async def run() -> Any:
        response = await create(handler, request, raw_request)
        if wants_ids and hasattr(response, "choices") and not request.use_beam_search:
            reply.add_token_ids(response, handler.engine_client.outputs, hides_reasoning)
        return response

    if not asks:
        handler.engine_client = Tee(handler.engine_client)
        return await run()
    if not is_chat and _reports_details(handler):
        handler.request_output_to_completion_response = functools.partial(
            reply.with_each_prompts_usage, handler.request_output_to_completion_response
        )
    given, score_only = request.model_extra.pop("logits", None), _allow_zero_tokens(request)
    return await _serve_with_logits(
        run,
        handler,
        request,
        raw_request,
        given,
        hides_reasoning=hides_reasoning,
        lists_prompts=not is_chat,
        score_only=score_only,
    )


async def serve_tokens(create: Create, handler: Any, request: Any, raw_request: Any = None) -> Any:
    """The token route's request drops the fields that it does not know, but its body has them."""
    if not _has_unclaimed_field(raw_request):
        return await create(handler, request, raw_request)
    handler, given = copy.copy(handler), (await raw_request.json())["logits"]
    context = request.parse_context if versions.output_mode(request) == "derender" else None
    hides_reasoning = context is not None and not context.include_reasoning
    run = functools.partial(create, handler, request, raw_request)
    return await _serve_with_logits(
        run, handler, request, raw_request, given, hides_reasoning=hides_reasoning
    )


async def _serve_with_logits(
    run: Callable[[], Awaitable[Any]],
    handler: Any,
    request: Any,
    raw_request: Any,
    given: Any,
    *,
    hides_reasoning: bool,
    lists_prompts: bool = False,
    score_only: bool = False,
) -> Any:
    """`run` calls vLLM's handler. `handler` is this request's own copy of that."""
    try:
        if raw_request is None or (writer := raw_request.scope.get(WRITER_KEY)) is None:
            raise OptionError("logits", ONLY_OUR_ROUTES)
        raw_request.scope[FIELD_KEY].claim()
        is_trusted = access.is_trusted(raw_request)
        tee = handler.engine_client = LogitsTee(
            handler.engine_client,
            writer,
            Ask.read(given, request, hides_reasoning),
            lists_prompts=lists_prompts,
            streamed=bool(request.stream),
            score_only=score_only,
            is_trusted=is_trusted,
        )
        writer.begin(tee.encoding, Settings.of(tee.vllm_config).stall_timeout_seconds)
        response = await run()
        if reply.is_whole(response):
            return reply.take_over(tee, response)
        if not hasattr(response, "error"):
            tee.admit()  # now, since a stream that has started can no longer have a status
        return response
    except Exception as error:
        if (response := _error_response(handler, error)) is None:
            raise
        return response


def _error_response(handler: Any, error: Exception) -> Any:
    """None if the error is not about logits."""
    if isinstance(error, Refused):
        metrics().refusals[error.reason].inc()
        status = error.status
        return handler.create_error_response(str(error), status.phrase, status, "logits")
    if isinstance(error, OptionError):
        error = refusal(str(error), error.option)
    parameter = str(getattr(error, "parameter", ""))
    # Newer releases lower `max_tokens` to the room that is left, and then blame that option.
    blamed, length = (parameter, getattr(error, "value", None)), handler.model_config.max_model_len
    if blamed in (("max_tokens", 0), ("input_tokens", length)):
        error = refusal(f"The prompt {no_room(length)}", "prompt")
    elif not parameter.startswith("logits"):
        return None
    metrics().refusals["invalid"].inc()
    return handler.create_error_response(error)


def _has_unclaimed_field(raw_request: Any) -> bool:
    field = None if raw_request is None else raw_request.scope.get(FIELD_KEY)
    return field is not None and field.is_unclaimed()


def _allow_zero_tokens(request: Any) -> bool:
    """vLLM must generate a token. Returns whether the request wanted none."""
    newer = getattr(request, "max_completion_tokens", None)
    name = "max_tokens" if newer is None else "max_completion_tokens"
    if vars(request)[name] != 0:
        return False
    setattr(request, name, 1)
    return True


def _reports_details(handler: Any) -> bool:
    """Whether replies say more of a prompt than a client can count for itself."""
    speculates = handler.engine_client.vllm_config.speculative_config is not None
    return speculates or handler.enable_prompt_tokens_details or handler.enable_per_request_metrics
