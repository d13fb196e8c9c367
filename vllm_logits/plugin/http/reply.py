"""Adds logits and token ids to a reply that is not streamed."""

import functools
from collections.abc import Callable
from typing import Any

import orjson

from vllm_logits.plugin import legacy
from vllm_logits.plugin.http.interceptor import LogitsInterceptor
from vllm_logits.plugin.http.writer import Body
from vllm_logits.plugin.serving.encoding import generated_fields
from vllm_logits.protocol import wire


def is_whole(response: Any) -> bool:
    """Returns whether a handler's result is a complete reply, rather than a stream or an error."""
    return hasattr(response, "choices") or _is_serialised(response)


def _is_serialised(response: Any) -> bool:
    """Returns whether the response is already bytes, as on the token route with `logprobs`."""
    return hasattr(response, "parts")


def defer_body(engine: LogitsInterceptor, response: Any) -> Any:
    """Has the `ReplyWriter` make and send the body. Returns an empty response for vLLM to send."""
    engine.writer.make_body = functools.partial(_make_body, engine, response)
    if _is_serialised(response):
        return type(response)([b"{}"])
    return type(response).model_construct()


def _make_body(engine: LogitsInterceptor, response: Any) -> Body:
    """Encodes the response with its rows. vLLM orders its choices by prompt, and then by index."""
    is_bytes = _is_serialised(response)
    reply = orjson.loads(b"".join(response.parts)) if is_bytes else response.model_dump()
    choices = iter(reply["choices"])
    for output in engine.outputs:
        for completion in output.outputs:
            choice = next(choices)
            choice |= generated_fields(completion)
            holder = choice if engine.options.lists_prompts else reply
            if (rows := output.prompt_logits) is not None:
                holder["prompt_logits"] = rows
            legacy.add_to_reply(holder, output)
    if engine.options.encoding == "binary":
        return Body("application/octet-stream", *wire.encode_binary(reply))
    return Body("application/json", None, wire.encode_json(reply, engine.options.encoding))


def with_each_prompts_usage(
    build: Callable[..., Any], outputs: list[Any], request: Any, *args: Any, **kwargs: Any
) -> Any:
    """Wraps the method that builds a completion, to give each choice the `usage` and `metrics` that
    its prompt would have had alone. vLLM reports cached tokens and timings only for a lone prompt.
    """
    if len(outputs) == 1 or request.echo:
        return build(outputs, request, *args, **kwargs)
    alone = [build([output], request, *args, **kwargs) for output in outputs]
    # The real response is built last, since each call also records the request's usage.
    response = build(outputs, request, *args, **kwargs)
    owners = (own for own in alone for _ in own.choices)
    for choice, own in zip(response.choices, owners, strict=True):
        choice.usage, choice.metrics = own.usage, own.metrics
    return response


def add_token_ids(response: Any, outputs: list[Any], hide_generated: bool) -> None:
    """Puts token ids at the top level of a reply, where trainers such as Agent Lightning look."""
    prompts = [output.prompt_token_ids for output in outputs]
    response.prompt_token_ids = prompts[0] if len(prompts) == 1 else prompts
    generated = [list(choice.token_ids) for output in outputs for choice in output.outputs]
    response.response_token_ids = None if hide_generated else generated
