"""The route that says what a server runs, so that a long job can tell when that changes."""

import asyncio
from http import HTTPStatus
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from vllm_logits.checks import refuse
from vllm_logits.plugin.http import own_routes

PATH = "/v1/logits/model"


async def serve(request: Request) -> Response:
    """Gives `instance`, which is new at each start, and on request each token's id."""
    state = request.app.state
    try:
        wanted = (await own_routes.read_fields(request, ["vocabulary"])).get("vocabulary", False)
        if not isinstance(wanted, bool):
            refuse("vocabulary", "true or false", wanted)
    except ValueError as error:
        return own_routes.refusal(str(error))
    if (engine := state.engine_client) is None:
        return own_routes.refusal("This server runs no model.", HTTPStatus.NOT_IMPLEMENTED)
    cards = await state.openai_serving_models.show_available_models()
    facts: dict[str, Any] = {
        "format_version": own_routes.FORMAT_VERSION,
        "instance": engine.vllm_config.instance_id,
        "models": [{"id": card.id, "root": card.root} for card in cards.data],
        "max_model_len": engine.model_config.max_model_len,
        "vocab_size": engine.model_config.get_vocab_size(),
    }
    if wanted:
        tokenizer = engine.renderer.tokenizer
        has_none = tokenizer is None  # with --skip-tokenizer-init
        facts["vocabulary"] = None if has_none else await asyncio.to_thread(tokenizer.get_vocab)
    return own_routes.answer(facts)
