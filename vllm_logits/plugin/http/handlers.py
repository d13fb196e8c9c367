"""Reads `"logits"` from a request, and runs vLLM's handler with a tee in place of the engine."""

import copy
import functools
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from vllm_logits.checks import OptionError
from vllm_logits.outputs import GENERATED
from vllm_logits.plugin import legacy
from vllm_logits.plugin.admit import ONLY_TWO_ROUTES, field_asks
from vllm_logits.plugin.errors import refusal
from vllm_logits.plugin.http import reply
from vllm_logits.plugin.http.limits import Refused
from vllm_logits.plugin.http.metrics import metrics
from vllm_logits.plugin.http.middleware import SCOPE_KEY
from vllm_logits.plugin.http.tee import LogitsTee, Tee
from vllm_logits.request.options import LogitsParams, parse_params
from vllm_logits.request.settings import Settings

Create = Callable[..., Awaitable[Any]]


async def serve(create: Create, handler: Any, request: Any, raw_request: Any = None) -> Any:
    """Every route that completes or chats, `/invocations` included, comes through here."""
    settings = Settings.of(handler.engine_client.vllm_config)
    # Anthropic's and Cohere's routes reuse the chat handler, but have no place for ids.
    wants_ids = request.return_token_ids or (
        settings.always_return_token_ids and ".openai." in type(handler).__module__
    )
    asks = field_asks(request) or legacy.is_default_for(request)
    if not (asks or wants_ids):
        return await create(handler, request, raw_request)

    handler, request = copy.copy(handler), request.model_copy()
    # In a completion the flag also drops the echoed text, which the setting must not do.
    if wants_ids and (_is_chat(request) or not request.echo):
        request.return_token_ids = True
    if asks:
        response = await _with_logits(create, handler, request, raw_request, settings)
    else:
        handler.engine_client = Tee(handler.engine_client)
        response = await create(handler, request, raw_request)
    if wants_ids and hasattr(response, "choices") and not request.use_beam_search:
        outputs = handler.engine_client.outputs
        reply.add_token_ids(response, outputs, _hides_reasoning(handler, request))
    return response


def refuse_elsewhere(
    to_sampling_params: Callable[..., Any], request: Any, *a: Any, **k: Any
) -> Any:
    """`serve` removes the field, so here it is on a route that would silently ignore it."""
    if field_asks(request):
        raise refusal(f"logits {ONLY_TWO_ROUTES}")
    return to_sampling_params(request, *a, **k)


async def _with_logits(
    create: Create, handler: Any, request: Any, raw_request: Any, settings: Settings
) -> Any:
    try:
        if raw_request is None or (writer := raw_request.scope.get(SCOPE_KEY)) is None:
            raise OptionError("logits", ONLY_TWO_ROUTES)
        _check_api_key(raw_request)
        ask = _take_ask(handler, request)
        tee = handler.engine_client = LogitsTee(
            handler.engine_client,
            writer,
            ask,
            is_chat=_is_chat(request),
            streamed=bool(request.stream),
            score_only=_allow_zero_tokens(request),
        )
        writer.begin(tee.encoding, settings.stall_timeout_seconds)
        response = await create(handler, request, raw_request)
        if hasattr(response, "choices"):
            writer.rewrite = functools.partial(reply.with_logits, tee)
        elif not hasattr(response, "error"):
            tee.admit()  # now, since a stream that has started can no longer have a status
        return response
    except Refused as error:
        metrics().refusals.labels(error.reason).inc()
        return handler.create_error_response(
            str(error), error.status.phrase, error.status, "logits"
        )
    except ValueError as error:
        if isinstance(error, OptionError):
            error = refusal(str(error), error.option)
        if str(getattr(error, "parameter", "")).startswith("logits"):
            metrics().refusals.labels("invalid").inc()
            return handler.create_error_response(error)
        raise


def _take_ask(handler: Any, request: Any) -> LogitsParams:
    given = request.model_extra.pop("logits", None)
    ask = parse_params({} if given is None else given, allow_empty=legacy.is_default_for(request))
    if request.use_beam_search:
        raise OptionError("logits", "is not available with beam search. Sample with n instead.")
    if request.stream and ask.encoding == "binary":
        raise OptionError("logits.encoding", "cannot be binary in a stream. Use base64 or json.")
    ask = legacy.for_http(ask, request)
    for part in GENERATED:
        if getattr(ask, part) is not None and _hides_reasoning(handler, request):
            raise OptionError(
                f"logits.{part}",
                "would reveal the reasoning that include_reasoning=false hides. "
                "Include the reasoning, or ask for prompt logits only.",
            )
    return ask


def _check_api_key(raw_request: Any) -> None:
    """vLLM guards routes by their prefix, which leaves `/invocations` open."""
    from vllm import envs
    from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

    keys = list(filter(None, raw_request.app.state.args.api_key or [envs.VLLM_API_KEY]))
    if keys and not AuthenticationMiddleware(None, keys).verify_token(raw_request.headers):
        raise Refused(
            "logits needs this server's API key. Send it as a bearer token.",
            HTTPStatus.UNAUTHORIZED,
            "unauthorized",
        )


def _allow_zero_tokens(request: Any) -> bool:
    """vLLM must generate a token. Returns whether the request wanted none."""
    newer = getattr(request, "max_completion_tokens", None)
    name = "max_tokens" if newer is None else "max_completion_tokens"
    if vars(request)[name] != 0:
        return False
    setattr(request, name, 1)
    return True


def _hides_reasoning(handler: Any, request: Any) -> bool:
    return _is_chat(request) and handler.parser_cls is not None and not request.include_reasoning


def _is_chat(request: Any) -> bool:
    return hasattr(request, "messages")
