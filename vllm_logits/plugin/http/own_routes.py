"""The routes that we add for our client: `/v1/logits/model`, `.../head` and `.../tokenize`."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from http import HTTPStatus
from typing import Any

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from vllm_logits.checks import check_names, refuse
from vllm_logits.plugin.compat import versions
from vllm_logits.plugin.frontend import chat_renderer
from vllm_logits.plugin.http import trust
from vllm_logits.plugin.http.guard import GUARD_KEY
from vllm_logits.plugin.http.writer import WRITER_KEY, error_response, json_response
from vllm_logits.plugin.serving import head, model, tokenize
from vllm_logits.plugin.serving.limits import MAX_BODY_BYTES, Refused
from vllm_logits.protocol.routes import FORMAT_VERSION

_CLIENT_CLOSED = 499  # Access logs use this status for a client that has hung up.
_TOO_LONG = "The body takes {:,} bytes, and the limit is {:,}."
_TEXT_TOO_LONG = "The text takes {:,} bytes as JSON, and a server tokenizes at most {:,} at once. "
_NEEDS_KEY = (
    "A caller on another machine, or behind a proxy, needs an API key for it. Start the server "
    "with --api-key, or fetch the head on its machine, through localhost."
)

_Route = Callable[[Request], Awaitable[Response]]


def _with_error_responses(route: _Route) -> _Route:
    """Decorates one of our own routes, so that its refusals become error responses."""

    @functools.wraps(route)
    async def serve(request: Request) -> Response:
        try:
            return await route(request)
        except ClientDisconnect:
            return Response(status_code=_CLIENT_CLOSED)
        except Refused as error:
            return error_response(str(error), error.status)
        except ValueError as error:
            return error_response(str(error), HTTPStatus.BAD_REQUEST)

    return serve


@_with_error_responses
async def serve_model(request: Request) -> Response:
    """Describes the server's model. With `vocabulary`, the reply also maps each token to its id.
    With `weights`, it also has a checksum of the base model or of the adapter that `model` names.
    """
    fields = await _read_fields(request, ["vocabulary", "weights", "model"])
    for flag in ("vocabulary", "weights"):
        if not isinstance(fields.get(flag, False), bool):
            refuse(flag, "true or false", fields[flag])
    if not isinstance(name := fields.get("model"), str | None):
        refuse("model", "a served name", name)
    if (engine := request.app.state.engine_client) is None:
        raise Refused("This server runs no model.", HTTPStatus.NOT_IMPLEMENTED)
    models = request.app.state.openai_serving_models
    cards = (await models.show_available_models()).data
    reply = {"format_version": FORMAT_VERSION} | model.describe(engine)
    reply["models"] = [{"id": card.id, "root": card.root} for card in cards]
    reply["vocab_size"] = engine.model_config.get_vocab_size()
    if fields.get("vocabulary"):
        tokenizer = engine.renderer.tokenizer
        has_none = tokenizer is None  # That is the case with --skip-tokenizer-init.
        reply["vocabulary"] = None if has_none else await asyncio.to_thread(tokenizer.get_vocab)
    if fields.get("weights"):
        if name is not None and all(card.id != name for card in cards):
            raise Refused(f"The model `{name}` does not exist.", HTTPStatus.NOT_FOUND)
        reply |= await model.describe_weights(engine, models.lora_requests.get(name))
    return json_response(reply)


@_with_error_responses
async def serve_head(request: Request) -> Response:
    """Takes a `question` about the LM head and its `arguments`. Returns each rank's answer."""
    engine, writer = request.app.state.engine_client, request.scope[WRITER_KEY]
    fields = await _read_fields(request, head.FIELDS)
    settings = head.check_offered(engine, None if trust.is_trusted(request) else _NEEDS_KEY)
    writer.begin("base64", settings.stall_timeout_seconds)
    answers = await head.answer(engine, fields, settings, writer.cleanup)
    return json_response({"format_version": FORMAT_VERSION} | answers)


@_with_error_responses
async def serve_tokenize(request: Request) -> Response:
    """Takes a `model` and `pairs` of a prompt and a completion. Returns each pair's tokens."""
    from vllm.entrypoints.serve.tokenize.protocol import TokenizeChatRequest

    state = request.app.state
    handler = state.serving_tokenization
    if not hasattr(state, "logits_encoder"):
        state.logits_encoder = chat_renderer.encoder_of_server(handler.online_renderer)
    # vLLM's default limit is ignored, since common texts for perplexity are longer than that.
    limit = versions.chosen_tokenize_limit(state.args)
    request.scope[GUARD_KEY].dismiss()  # The guard would keep a copy of the body, however long.
    fields = await _read_fields(request, ["model", "pairs"], _TEXT_TOO_LONG + tokenize.ADVICE)
    # vLLM can check a model's name only as part of one of its own requests.
    named = TokenizeChatRequest(model=fields.get("model"), messages=[])
    if (error := await handler._check_model(named)) is not None:
        return JSONResponse(error.model_dump(), error.error.code)
    work = tokenize.encode_pairs(state.logits_encoder, fields.get("pairs"), limit)
    return json_response(await _while_connected(request, work))


async def _read_fields(request: Request, names: Sequence[str], too_long: str = _TOO_LONG) -> Any:
    """Parses a body that may have the fields `names`. `too_long` formats its size and the limit."""
    body, size = bytearray(), 0
    # Even a body that is too long is read to its end, or the client would not get the refusal.
    async for piece in request.stream():
        if (size := size + len(piece)) <= MAX_BODY_BYTES:
            body += piece
    if size > MAX_BODY_BYTES:
        raise ValueError(too_long.format(size, MAX_BODY_BYTES))
    if not isinstance(fields := orjson.loads(body), dict):
        refuse("The body", "a JSON object", fields)
    check_names(fields, names, "body")
    return fields


async def _while_connected(request: Request, work: Coroutine[Any, Any, Any]) -> Any:
    """Awaits `work`. The body has been read, so `receive` returns only if the client hangs up."""
    tasks = working, _ = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        for task in tasks:
            task.cancel()
