"""The routes `/v1/logits/model` and `/v1/logits/head`, and what they share with `tokenize.py`."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Sequence
from http import HTTPStatus
from typing import Any

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from vllm_logits.checks import check_names, refuse
from vllm_logits.plugin.http import trust
from vllm_logits.plugin.http.writer import WRITER_KEY
from vllm_logits.plugin.serving import head, model
from vllm_logits.plugin.serving.limits import MAX_BODY_BYTES, Refused
from vllm_logits.protocol.routes import FORMAT_VERSION

_CLIENT_CLOSED = 499  # Access logs use this status for a client that has hung up.
_TOO_LONG = "The body takes {:,} bytes, and the limit is {:,}."
_NEEDS_KEY = (
    "A caller on another machine, or behind a proxy, needs an API key for it. Start the server "
    "with --api-key, or fetch the head on its machine, through localhost."
)

_Route = Callable[[Request], Awaitable[Response]]


def with_error_responses(route: _Route) -> _Route:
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


@with_error_responses
async def serve_model(request: Request) -> Response:
    """Describes the server's model. With `vocabulary`, the reply also maps each token to its id.
    With `weights`, it also has a checksum of the base model or of the adapter that `model` names.
    """
    fields = await read_fields(request, ["vocabulary", "weights", "model"])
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


@with_error_responses
async def serve_head(request: Request) -> Response:
    """Takes a `question` about the LM head and its `arguments`. Returns each rank's answer."""
    engine, writer = request.app.state.engine_client, request.scope[WRITER_KEY]
    fields = await read_fields(request, head.FIELDS)
    settings = head.check_offered(engine, None if trust.is_trusted(request) else _NEEDS_KEY)
    writer.begin("base64", settings.stall_timeout_seconds)
    answers = await head.answer(engine, fields, settings, writer.cleanup)
    return json_response({"format_version": FORMAT_VERSION} | answers)


async def read_fields(request: Request, names: Sequence[str], too_long: str = _TOO_LONG) -> Any:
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


def json_response(content: dict[str, Any], status: int = HTTPStatus.OK) -> Response:
    encoded = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(encoded, int(status), media_type="application/json")


def error_response(message: str, status: HTTPStatus, param: str | None = None) -> Response:
    """Returns an error in vLLM's format. By its `type`, "NotFoundError" for a 404, our client tells
    an unknown model from a missing route.
    """
    kind = status.phrase.replace(" ", "") + "Error"
    error = {"message": message, "type": kind, "param": param, "code": status.value}
    return json_response({"error": error}, status)
