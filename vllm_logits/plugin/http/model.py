"""The route that says what a server runs, so that a long job can tell when that changes."""

import asyncio
import hashlib
from http import HTTPStatus
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from vllm_logits.checks import refuse
from vllm_logits.plugin.http import own_routes
from vllm_logits.plugin.worker import weights

PATH = "/v1/logits/model"
_TURN = asyncio.Lock()  # One checksum at a time lets the engine take steps between them.


async def serve(request: Request) -> Response:
    """Gives `instance`, which is new at each start. On request it adds `vocabulary`, each token's
    id, and `describe_weights` of the base model or of the adapter that `model` names.
    """
    state = request.app.state
    try:
        fields = await own_routes.read_fields(request, ["vocabulary", "weights", "model"])
        for name in ("vocabulary", "weights"):
            if not isinstance(fields.get(name, False), bool):
                refuse(name, "true or false", fields[name])
        if not isinstance(model := fields.get("model"), str | None):
            refuse("model", "a served name", model)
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
    if fields.get("vocabulary"):
        tokenizer = engine.renderer.tokenizer
        has_none = tokenizer is None  # with --skip-tokenizer-init
        facts["vocabulary"] = None if has_none else await asyncio.to_thread(tokenizer.get_vocab)
    if fields.get("weights"):
        if model is not None and all(card.id != model for card in cards.data):
            return own_routes.refusal(f"The model `{model}` does not exist.", HTTPStatus.NOT_FOUND)
        facts |= await describe_weights(
            engine, state.openai_serving_models.lora_requests.get(model)
        )
    return own_routes.answer(facts)


async def describe_weights(engine: Any, adapter: Any) -> dict[str, Any]:
    """`weights_id` is a checksum of samples of every tensor, as the workers hold them. So it can be
    compared only between servers with the same `weights_layout`. It is None if they cannot be read.
    """
    # Load balancing moves experts between ranks, and a sleeping engine's weights are away.
    if not (engine.vllm_config.parallel_config.enable_eplb or await engine.is_sleeping()):
        adapter_id = None if adapter is None else adapter.lora_int_id
        async with _TURN:
            answers = await engine.collective_rpc(weights.METHOD, args=(adapter_id,))
        if all(answers):
            facts = {"weights_id": "checksum", "weights_layout": "layout"}
            return {name: _digest([each[key] for each in answers]) for name, key in facts.items()}
    return {"weights_id": None, "weights_layout": None}


def _digest(facts: list[Any]) -> str:
    return hashlib.sha256(str(facts).encode()).hexdigest()[:16]
