"""Adds logits and token ids to a reply that is not streamed."""

import json
from typing import Any

from vllm_logits import wire
from vllm_logits.outputs import GENERATED
from vllm_logits.plugin import legacy
from vllm_logits.plugin.http.middleware import Body
from vllm_logits.plugin.http.tee import LogitsTee


def with_logits(tee: LogitsTee, stock: bytes) -> Body:
    """vLLM lists each prompt's choices in turn."""
    reply = json.loads(stock)
    choices = iter(reply["choices"])
    for output in tee.outputs:
        for completion in output.outputs:
            choice = next(choices)
            choice |= generated_fields(completion)
            holder = reply if tee.is_chat else choice
            if output.prompt_logits is not None:
                holder["prompt_logits"] = output.prompt_logits
            legacy.add_to_reply(holder, output)
    if tee.encoding == "binary":
        return Body("application/octet-stream", *wire.encode_binary(reply))
    return Body("application/json", None, wire.encode_json(reply, tee.encoding))


def generated_fields(completion: Any) -> dict[str, Any]:
    fields = {name: getattr(completion, name) for name in GENERATED.values()}
    return {field: rows for field, rows in fields.items() if rows is not None}


def add_token_ids(response: Any, outputs: list[Any], hide_generated: bool) -> None:
    """At the top level, where trainers such as Agent Lightning read them."""
    prompts = [output.prompt_token_ids for output in outputs]
    response.prompt_token_ids = prompts[0] if len(prompts) == 1 else prompts
    generated = [list(choice.token_ids) for output in outputs for choice in output.outputs]
    response.response_token_ids = None if hide_generated else generated
