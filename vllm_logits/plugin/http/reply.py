"""Writes a whole reply, or a chunk of a stream: vLLM's own fields, with logits and token ids."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

import orjson

from vllm_logits.logits import Logits
from vllm_logits.outputs import GENERATED
from vllm_logits.plugin import legacy
from vllm_logits.plugin.http.tee import LogitsTee
from vllm_logits.plugin.http.writer import Body
from vllm_logits.protocol import wire

_BYTES_ON_THE_LOOP = 1 << 16


def is_whole(response: Any) -> bool:
    """Whether a handler's result is a complete reply, rather than a stream or an error."""
    return hasattr(response, "choices") or _is_serialised(response)


def _is_serialised(response: Any) -> bool:
    """With `logprobs`, the token route has only the bytes of its reply."""
    return hasattr(response, "parts")


def take_over(tee: LogitsTee, response: Any) -> Any:
    """Leaves the body to our middleware. Returns an empty response for vLLM's router to send."""
    tee.writer.make_body = functools.partial(_make_body, tee, response)
    if _is_serialised(response):
        return type(response)([b"{}"])
    return type(response).model_construct()


def _make_body(tee: LogitsTee, response: Any) -> Body:
    """vLLM lists each prompt's choices in turn."""
    is_bytes = _is_serialised(response)
    reply = orjson.loads(b"".join(response.parts)) if is_bytes else response.model_dump()
    choices = iter(reply["choices"])
    for output in tee.outputs:
        for completion in output.outputs:
            choice = next(choices)
            choice |= generated_fields(completion)
            holder = choice if tee.lists_prompts else reply
            if (rows := output.prompt_logits) is not None:
                holder["prompt_logits"] = rows
            legacy.add_to_reply(holder, output)
    if tee.encoding == "binary":
        return Body("application/octet-stream", *wire.encode_binary(reply))
    return Body("application/json", None, wire.encode_json(reply, tee.encoding))


def with_each_prompts_usage(
    build: Callable[..., Any], outputs: list[Any], request: Any, *args: Any, **kwargs: Any
) -> Any:
    """vLLM reports cached tokens and timings only for a lone prompt. In a list, each choice gets
    the `usage` and `metrics` that its prompt would have had alone.
    """
    if len(outputs) == 1 or request.echo:
        return build(outputs, request, *args, **kwargs)
    alone = [build([output], request, *args, **kwargs) for output in outputs]
    response = build(outputs, request, *args, **kwargs)  # last, since it also records the usage
    owners = (own for own in alone for _ in own.choices)
    for choice, own in zip(response.choices, owners, strict=True):
        choice.usage, choice.metrics = own.usage, own.metrics
    return response


async def encode_chunk(chunk: dict[str, Any], encoding: str) -> bytes:
    """As JSON. Large rows are encoded on a thread, so that other requests go on."""

    def encode() -> bytes:
        return b"".join(wire.encode_json(chunk, encoding))

    values = (x for holder in (chunk, *chunk.get("choices", ())) for x in holder.values())
    size = sum(size_of(x) for x in values if isinstance(x, Logits))
    return await asyncio.to_thread(encode) if size > _BYTES_ON_THE_LOOP else encode()


def size_of(rows: Logits) -> int:
    return sum(array.nbytes for array in rows.arrays().values())


def generated_fields(completion: Any) -> dict[str, Any]:
    fields = {name: getattr(completion, name) for name in GENERATED.values()}
    return {field: rows for field, rows in fields.items() if rows is not None}


def add_token_ids(response: Any, outputs: list[Any], hide_generated: bool) -> None:
    """At the top level, where trainers such as Agent Lightning read them."""
    prompts = [output.prompt_token_ids for output in outputs]
    response.prompt_token_ids = prompts[0] if len(prompts) == 1 else prompts
    generated = [list(choice.token_ids) for output in outputs for choice in output.outputs]
    response.response_token_ids = None if hide_generated else generated
