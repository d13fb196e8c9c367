"""One function for each kind of HTTP request: it writes the body, and checks the reply.

`AsyncClient` and `ServerBackend` both send through these.
"""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator
from typing import Any

import pybase64

from vllm_logits.client import errors, replies
from vllm_logits.client.errors import ServerError, decoding, require_list
from vllm_logits.client.replies import Reply
from vllm_logits.client.transport import Transport
from vllm_logits.head.head import Head, fetch_head
from vllm_logits.logits import Logits
from vllm_logits.outputs import ATTRIBUTES
from vllm_logits.protocol.errors import Code
from vllm_logits.protocol.routes import FORMAT_VERSION, HEAD, MODEL, TOKENIZE
from vllm_logits.request.options import PARTS, LogitsParams, view_options, views_of
from vllm_logits.scoring.plan import Prefill
from vllm_logits.tokens import Input, Tokens

Body = dict[str, Any]


async def prefill(transport: Transport, batch: list[Prefill]) -> list[Logits]:
    """Returns the prompt rows of each request in the batch."""
    shared = batch[0].view
    logits: Body = {"prompt": view_options(shared), "encoding": transport.encoding}
    views = [{} if each.view is shared else view_options(each.view, shared) for each in batch]
    if any(views):
        logits["views"] = views
    # vLLM generates one token even for a `max_tokens` of 0, which some proxies refuse.
    body: Body = {"model": transport.model, "max_tokens": 1, "temperature": 0, "detokenize": False}
    body |= {"prompt": [request.prompt for request in batch], "logits": logits}
    reply = await transport.post("completions", body)
    results = []
    for choice in require_list(reply, "choices", len(batch)):
        with decoding():
            results.append(choice.get("prompt_logits"))
        if results[-1] is None:
            raise ServerError(errors.NO_PLUGIN.format(field="prompt_logits"))
        errors.check_not_aborted(choice)
    return results


def generation_body(transport: Transport, params: LogitsParams, options: Body) -> Body:
    """Returns the body of a completion or a chat. `options` are the route's other fields."""
    logits: Body = {part: view_options(view) for part, view in views_of(params).items()}
    needs_json = options.get("stream") or options.get("prompt_logprobs") is not None
    default = "base64" if needs_json and transport.encoding == "binary" else transport.encoding
    logits["encoding"] = params.encoding or default
    if params.in_prompt_logprobs:
        logits["in_prompt_logprobs"] = True
    # With `return_token_ids`, vLLM would leave out the text of an echoed prompt.
    defaults = {"model": transport.model, "return_token_ids": not options.get("echo")}
    return defaults | options | {"logits": logits}


async def generate(transport: Transport, path: str, body: Body) -> AsyncGenerator[Reply]:
    """Yields the reply to one prompt or conversation, or each chunk of its stream."""
    missing = _parts(body)
    async with contextlib.aclosing(transport.replies(path, body)) as responses:
        async for response in responses:
            require_list(response, "choices")
            with decoding():
                reply = Reply.read(response)
            missing -= reply.parts()
            # Every part has begun by the first choice's first token, so a missing one never comes.
            if missing and any(c.index == 0 and c.token_ids for c in reply.outputs):
                break
            yield reply
    _check_none_missing(missing)


async def complete(transport: Transport, body: Body, prompts: list[Any]) -> list[Reply]:
    """Sends several prompts in one request. Returns the reply that each would have had alone."""
    if len(prompts) == 1:
        return [x async for x in generate(transport, "completions", body | {"prompt": prompts[0]})]
    response = await transport.post("completions", body | {"prompt": prompts})
    require_list(response, "choices")
    with decoding():
        _check_none_missing(_parts(body) - Reply.read(response).parts())
        return list(map(Reply.read, replies.split(response, len(prompts), body.get("n") or 1)))


async def tokenize(transport: Transport, inputs: list[Input]) -> list[Tokens]:
    """Has the server run `tokens/` on the inputs."""
    body = {"model": transport.model, "pairs": [each.to_json() for each in inputs]}
    reply = await _post_to_own_route(transport, TOKENIZE, body, " Or give token ids.")
    with decoding():
        return list(map(Tokens.read, require_list(reply, "pairs", len(inputs))))


async def describe(transport: Transport, **fields: Any) -> Body:
    """Returns what the server runs. `vocabulary=True` and `weights=True` add those facts."""
    return _check_version(await _post_to_own_route(transport, MODEL, fields), MODEL)


async def head(transport: Transport, holder: Any) -> Head:
    """Downloads the LM head, unless `holder` has cached the same one.

    The head is assembled and checked on a thread, so that the event loop stays free.
    """
    loop, abandoned = asyncio.get_running_loop(), threading.Event()

    def call_workers(question: str, *arguments: Any) -> list[Any]:
        if abandoned.is_set():
            raise asyncio.CancelledError
        post = _post_to_own_route(transport, HEAD, {"question": question, "arguments": arguments})
        reply = _check_version(asyncio.run_coroutine_threadsafe(post, loop).result(), HEAD)
        with decoding():
            return _as_bytes(require_list(reply, "answers"))

    try:
        return await asyncio.to_thread(fetch_head, call_workers, holder)
    finally:
        abandoned.set()


async def _post_to_own_route(transport: Transport, path: str, body: Body, advice: str = "") -> Any:
    try:
        return await transport.post(path, body)
    except ServerError as error:
        # Through Dynamo, these requests travel as completions, so a 404 there is about the model.
        is_about_model = error.code == Code.UNKNOWN_MODEL or transport.is_dynamo
        if error.status not in (404, 405) or is_about_model:
            raise
        message = errors.NO_ROUTE.format(path=path) + advice
        raise ServerError(f"{error}. {message}", error.status, Code.NO_ROUTE) from None


def _check_version(reply: Any, path: str) -> Body:
    if not isinstance(reply, dict) or reply.get("format_version") != FORMAT_VERSION:
        raise ServerError(
            f"This client cannot read the reply from /v1/{path}. Check that base_url is a "
            "vLLM, and install the server's release of vllm-logits here."
        )
    return reply


def _as_bytes(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_bytes, value))
    return pybase64.b64decode(value, validate=True) if isinstance(value, str) else value


def _parts(body: Body) -> set[str]:
    return {part for part in PARTS if part in body["logits"]}


def _check_none_missing(parts: set[str]) -> None:
    if parts:
        raise ServerError(errors.NO_PLUGIN.format(field=ATTRIBUTES[min(parts)]))
