"""Answers what our client would put to our own routes, which Dynamo's front end does not have.

A question comes in place of an ask, and the engine does not run its request.
"""

from http import HTTPStatus
from pathlib import Path
from typing import Any

from vllm_logits.checks import OptionError, check_names, refuse
from vllm_logits.plugin.dynamo.exchange import BUDGET, WAY_OUT
from vllm_logits.plugin.frontend import chat_renderer
from vllm_logits.plugin.http import head, model, own_routes, tokenize
from vllm_logits.plugin.serving.limits import Refused
from vllm_logits.request.settings import Settings
from vllm_logits.tokens import TokenError

_FIELDS = {"tokenize": ["pairs"], "head": ["question", "arguments"], "model": ["weights"]}
_HEAD = head.HeadRoute()


def is_one(given: Any) -> bool:
    return isinstance(given, dict) and "route" in given


async def answer(handler: Any, request: Any, given: dict[str, Any]) -> dict[str, Any]:
    engine = handler.engine_client
    if not isinstance(route := given.pop("route"), str) or route not in _FIELDS:
        refuse("logits.route", f"one of {', '.join(_FIELDS)}", route)
    check_names(given, ["route", *_FIELDS[route]], "logits")
    if route == "model":
        adapter = handler._resolve_lora_request(request["model"])
        root = handler.config.model if adapter is None else adapter.lora_path
        facts = {"root": root, "max_model_len": engine.model_config.max_model_len}
        facts["instance"] = engine.vllm_config.instance_id
        return facts | (
            await model.describe_weights(engine, adapter) if given.get("weights") else {}
        )
    if route == "head":
        is_open = Settings.of(engine.vllm_config).has_chosen_views
        size = head.reserve(BUDGET, head.check_offered(engine, None if is_open else WAY_OUT))
        try:
            return await _HEAD.answer(engine, given)
        finally:
            BUDGET.release(size)
    return await _tokenize(handler, request, given)


async def _tokenize(handler: Any, request: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The worker renders chats itself, with the template that it has given to the front end."""
    if sum(map(len, request["annotations"])) > own_routes.MAX_BYTES:
        raise OptionError(
            "The text",
            f"is longer than the {own_routes.MAX_BYTES:,} characters that a worker tokenizes at "
            "once. Tokenize it yourself, and give the ids.",
        )
    if not hasattr(handler, "_logits_encoder"):
        file = handler.config.custom_jinja_template
        template = Path(file).read_text("utf-8") if file else None
        renderer = handler.engine_client.renderer
        handler._logits_encoder = chat_renderer.encoder_of(
            renderer, template, trusts_requests=False
        )
    try:
        return await tokenize.encode_pairs(handler._logits_encoder, given.get("pairs"))
    except TokenError as error:
        raise Refused(str(error), HTTPStatus.BAD_REQUEST, "invalid") from None
