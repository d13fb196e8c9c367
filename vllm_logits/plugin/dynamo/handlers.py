"""Wraps Dynamo's handlers, to find a request's logits options and to put rows into its chunks."""

import contextlib
import functools
import re
import uuid
from collections.abc import AsyncGenerator, Callable, Mapping
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any

import orjson

from vllm_logits.checks import OptionError
from vllm_logits.plugin.dynamo import own_routes
from vllm_logits.plugin.dynamo.interceptor import DynamoInterceptor
from vllm_logits.plugin.frontend.admit import unhandled_field
from vllm_logits.plugin.serving.limits import Refused
from vllm_logits.protocol import nvext
from vllm_logits.protocol.errors import FAILED_IN_ENGINE, code_in
from vllm_logits.tokens import TokenError

Chunks = AsyncGenerator[dict[str, Any]]

# The front end splits a list of prompts into requests, whose ids end with the prompt's index.
_ID_IN_A_LIST = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}-\d+", re.IGNORECASE)
_interceptor: ContextVar[DynamoInterceptor | None] = ContextVar("interceptor", default=None)


def intercept(
    generate: Callable[..., Any], engine: Any, prompt: Any, params: Any, *args: Any, **kwargs: Any
) -> Any:
    """Wraps `AsyncLLM.generate`. A handler's first call of it is the one for its own request."""
    if (interceptor := _interceptor.get()) is None:
        return generate(engine, prompt, params, *args, **kwargs)
    _interceptor.set(None)
    params = interceptor.admit(prompt, params)
    return interceptor.follow(generate(engine, prompt, params, *args, **kwargs))


def refuse_logits(
    message: str, generate: Callable[..., Any], handler: Any, request: Any, *args: Any, **kw: Any
) -> Any:
    """Wraps a handler that cannot serve logits, so that it refuses only the requests for them."""

    async def refusal() -> Chunks:
        raise _error(message)
        yield

    return refusal() if _annotations(request) else generate(handler, request, *args, **kw)


def _annotations(request: Any) -> list[str]:
    """Returns the `logits:` annotations. With --use-vllm-tokenizer, they are still in `nvext`."""
    if not isinstance(request, Mapping):
        return []
    given = request.get("annotations") or (request.get("nvext") or {}).get("annotations") or ()
    return [each for each in given if each.startswith(nvext.PREFIX)]


def _serve(
    role: Callable[..., Chunks],
    generate: Callable[..., Chunks],
    handler: Any,
    request: Any,
    context: Any,
    request_id: str,
) -> Chunks:
    """Wraps `generate`, the handler of a worker whose `role` is `_decode` or `_prefill`."""
    # This tells admission that it is in a server, where a client's `extra_args` may not ask.
    unhandled_field.set(lambda: False)
    run = functools.partial(generate, handler, request, context, request_id)
    if not _annotations(request):
        return run()

    async def chunks() -> Chunks:
        from vllm.exceptions import GenerationError, VLLMValidationError

        try:
            given = _read(request, request_id)
            async with contextlib.aclosing(role(run, handler, request, given)) as own:
                async for chunk in own:
                    yield chunk
        except Refused as error:
            raise _error(str(error), error.status) from None
        except (OptionError, TokenError, VLLMValidationError) as error:
            raise _error(str(error)) from None
        except GenerationError as error:
            if code_in(str(error)) not in FAILED_IN_ENGINE:
                raise
            raise _error(str(error), HTTPStatus.INTERNAL_SERVER_ERROR) from None

    return chunks()


async def _decode(run: Callable[[], Chunks], handler: Any, request: Any, given: Any) -> Chunks:
    """Serves a request on a decode worker, or on a worker that does both prefill and decoding."""
    if own_routes.is_call(given):
        answer = await own_routes.answer(handler, request, given)
        yield _attach({"index": 0, "token_ids": [], "finish_reason": "stop"}, "engine_data", answer)
        return
    _interceptor.set(own := DynamoInterceptor(handler, request, given))
    with own.cleanup:
        try:
            async with contextlib.aclosing(run()) as chunks:
                async for chunk in chunks:
                    # Dynamo's own refusals come before admission, as a chunk without an index.
                    if own.is_admitted and (payload := await own.payload_for(chunk["index"])):
                        _attach(chunk, "engine_data", payload)
                    yield chunk
        except (Refused, OptionError):
            if not own.is_admitted:
                await _release_prefill(handler, request)
            raise


async def _prefill(run: Callable[[], Chunks], handler: Any, request: Any, given: Any) -> Chunks:
    """Serves a request on a prefill worker. The front end passes the `disaggregated_params` of the
    first chunk on to the decode worker, so the prompt's rows go there.
    """
    if own_routes.is_call(given):  # The decode worker will answer the call.
        yield _attach({"token_ids": [0]}, "disaggregated_params", {})
        return
    _interceptor.set(own := DynamoInterceptor(handler, request, given, is_prefill=True))
    with own.cleanup:
        chunks = [chunk async for chunk in run()]  # Each choice generates only one token.
        if chunks:
            _attach(chunks[0], "disaggregated_params", await own.handover())
        for chunk in chunks:
            yield chunk


decode = functools.partial(_serve, _decode)
prefill = functools.partial(_serve, _prefill)
decode_text = functools.partial(
    refuse_logits,
    "logits is not available from a worker with --use-vllm-tokenizer, whose replies have no "
    "engine_data. Start the worker without it.",
)


async def _release_prefill(handler: Any, request: Any) -> None:
    """Frees the prompt's KV cache on the prefill worker, which would keep it until a timeout."""
    handed = (request.get("prefill_result") or {}).get("disaggregated_params") or {}
    if (state := handed.get("kv_transfer_params") or {}).get("do_remote_prefill"):
        rank = handler._to_local_dp_rank((request.get("routing") or {}).get("dp_rank"))
        await handler.engine_client.notify_kv_transfer_request_rejected(
            uuid.uuid4().hex, state, data_parallel_rank=rank
        )


def _read(request: Any, request_id: str) -> Any:
    """Returns the parsed annotation, after checking that Dynamo can deliver all of its rows."""
    from dynamo.vllm.handlers import _nvext_extra_field_requested

    [text, *others] = _annotations(request)
    if others:
        raise OptionError("logits", "is in nvext.annotations more than once. Merge them.")
    if not _nvext_extra_field_requested(request, "engine_data"):
        raise OptionError(
            "logits", 'comes back in nvext.engine_data. Add "engine_data" to nvext.extra_fields.'
        )
    if _ID_IN_A_LIST.fullmatch(request_id):
        raise OptionError(
            "logits",
            "cannot be had for a list of prompts through Dynamo, which would keep the rows of only "
            "one. Send each prompt in a request of its own.",
        )
    # Dynamo may migrate a request with n=1 to another worker, and does not tell that worker so.
    is_movable = (request["sampling_options"].get("n") or 1) == 1
    if is_movable and not _nvext_extra_field_requested(request, "completion_token_ids"):
        raise OptionError(
            "logits",
            'needs "completion_token_ids" in nvext.extra_fields, unless n is above 1. Only those '
            "ids show whether rows were lost with a worker.",
        )
    try:
        return orjson.loads(text.removeprefix(nvext.PREFIX))
    except orjson.JSONDecodeError as error:
        example = nvext.PREFIX + '{"prompt": {"top_k": 5}}'
        raise OptionError("logits", f"is not JSON ({error}). Write it as {example}.") from None


def _attach(chunk: dict[str, Any], field: str, payload: dict[str, Any]) -> dict[str, Any]:
    ours = {nvext.KEY: {"format_version": nvext.FORMAT_VERSION} | payload}
    chunk[field] = (chunk.get(field) or {}) | ours
    return chunk


def _error(message: str, status: int = HTTPStatus.BAD_REQUEST) -> Exception:
    """Returns the only kind of exception whose text the front end passes on to the client."""
    from dynamo.llm.exceptions import InvalidArgument

    return InvalidArgument(nvext.with_status(message, status))
