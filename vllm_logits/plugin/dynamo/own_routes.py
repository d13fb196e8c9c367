"""Serves our own routes (`protocol/routes.py`), which cannot be added to Dynamo's front end.

Our client sends such a call as a completion request, whose `logits:` annotation has a `route` and
that route's fields. The engine does not run that request.
"""

import contextlib
from pathlib import Path
from typing import Any

from vllm_logits.checks import OptionError, check_names, refuse
from vllm_logits.plugin.dynamo.interceptor import UNTRUSTED_ADVICE
from vllm_logits.plugin.frontend import chat_renderer
from vllm_logits.plugin.serving import head, model, tokenize
from vllm_logits.plugin.serving.limits import MAX_BODY_BYTES
from vllm_logits.request.settings import Settings

_FIELDS = {"tokenize": ("pairs",), "head": head.FIELDS, "model": ("weights",)}


def is_call(given: Any) -> bool:
    return isinstance(given, dict) and "route" in given


async def answer(handler: Any, request: Any, given: dict[str, Any]) -> dict[str, Any]:
    engine = handler.engine_client
    if not isinstance(route := given.pop("route"), str) or route not in _FIELDS:
        refuse("logits.route", f"one of {', '.join(_FIELDS)}", route)
    check_names(given, ["route", *_FIELDS[route]], "logits")
    if route == "model":
        adapter = handler._resolve_lora_request(request["model"])
        root = handler.config.model if adapter is None else adapter.lora_path
        weights = await model.describe_weights(engine, adapter) if given.get("weights") else {}
        return {"root": root} | model.describe(engine) | weights
    if route == "head":
        is_open = Settings.of(engine.vllm_config).has_chosen_views
        settings = head.check_offered(engine, None if is_open else UNTRUSTED_ADVICE)
        with contextlib.ExitStack() as cleanup:
            return await head.answer(engine, given, settings, cleanup)
    return await _tokenize(handler, request, given)


async def _tokenize(handler: Any, request: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Tokenizes in the worker, with the chat template that the worker has given the front end."""
    if sum(map(len, request["annotations"])) > MAX_BODY_BYTES:
        limit = f"the {MAX_BODY_BYTES:,} characters that a worker tokenizes at once"
        raise OptionError("The text", f"is longer than {limit}. {tokenize.ADVICE}")
    if not hasattr(handler, "_logits_encoder"):
        file = handler.config.custom_jinja_template
        template = Path(file).read_text("utf-8") if file else None
        renderer = handler.engine_client.renderer
        handler._logits_encoder = chat_renderer.encoder_of(
            renderer, template, trusts_requests=False
        )
    return await tokenize.encode_pairs(handler._logits_encoder, given.get("pairs"))
