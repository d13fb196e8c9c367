"""The route `/v1/logits/tokenize`. Its work is cancelled if the client hangs up."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from vllm_logits.plugin.compat import versions
from vllm_logits.plugin.frontend import chat_renderer
from vllm_logits.plugin.http import own_routes
from vllm_logits.plugin.http.guard import GUARD_KEY
from vllm_logits.plugin.serving.tokenize import ADVICE, encode_pairs

_TOO_LONG = "The text takes {:,} bytes as JSON, and a server tokenizes at most {:,} at once. "


@own_routes.with_error_responses
async def serve(request: Request) -> Response:
    """Takes a `model` and `pairs` of a prompt and a completion. Returns each pair's tokens."""
    from vllm.entrypoints.serve.tokenize.protocol import TokenizeChatRequest

    state = request.app.state
    handler = state.serving_tokenization
    if not hasattr(state, "logits_encoder"):
        state.logits_encoder = chat_renderer.encoder_of_server(handler.online_renderer)
    # vLLM's default limit is ignored, since common texts for perplexity are longer than that.
    limit = versions.chosen_tokenize_limit(state.args)
    request.scope[GUARD_KEY].dismiss()  # The guard would keep a copy of the body, however long.
    fields = await own_routes.read_fields(request, ["model", "pairs"], _TOO_LONG + ADVICE)
    # vLLM can check a model's name only as part of one of its own requests.
    named = TokenizeChatRequest(model=fields.get("model"), messages=[])
    if (error := await handler._check_model(named)) is not None:
        return JSONResponse(error.model_dump(), error.error.code)
    work = encode_pairs(state.logits_encoder, fields.get("pairs"), limit)
    return own_routes.json_response(await _while_connected(request, work))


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
