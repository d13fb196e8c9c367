"""Answers what our client would put to our own routes, which Dynamo's front end does not have.

A question comes in place of an ask, and the engine does not run its request.
"""

from typing import Any

from vllm_logits.checks import OptionError, check_names, refuse
from vllm_logits.plugin.dynamo.exchange import BUDGET
from vllm_logits.plugin.http import head, own_routes, tokenize
from vllm_logits.scoring.inputs import Chat
from vllm_logits.scoring.tokens import PairEncoder

_FIELDS = {"tokenize": ["pairs"], "head": ["question", "arguments"], "model": []}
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
        return {"root": root, "max_model_len": engine.model_config.max_model_len}
    if route == "head":
        size = head.reserve(BUDGET, head.check_offered(engine))
        try:
            return await _HEAD.answer(engine, given)
        finally:
            BUDGET.release(size)
    return await _tokenize(engine, request, given)


async def _tokenize(engine: Any, request: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Messages stand for the request's own, which the front end has rendered."""
    if sum(map(len, request["annotations"])) > own_routes.MAX_BYTES:
        raise OptionError(
            "The text",
            f"is longer than the {own_routes.MAX_BYTES:,} characters that a worker tokenizes at "
            "once. Tokenize it yourself, and give the ids.",
        )
    pairs = tokenize.read_pairs(given.get("pairs"))
    encoder = PairEncoder(engine.renderer.get_tokenizer, engine.model_config.hf_config.model_type)
    chats = [prompt for prompt, _ in pairs if isinstance(prompt, Chat)]
    if chats and len(pairs) > 1:
        raise OptionError("pairs", "has messages beside other prompts. Send them alone.")
    encoder.rendered = dict.fromkeys(chats, request["token_ids"])
    encoded = await tokenize.encode_pairs(encoder.encode, pairs)
    return {"pairs": [x | {"token_ids": x["token_ids"].tolist()} for x in encoded["pairs"]]}
