"""The route by which our client has pairs and long texts tokenized, many at a time.

vLLM's `/tokenize` takes one text a request, and cannot say where a completion begins.
"""

import asyncio
from http import HTTPStatus
from typing import Any

import orjson
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from vllm_logits.checks import OptionError, check_names, refuse
from vllm_logits.plugin import versions
from vllm_logits.scoring import inputs
from vllm_logits.scoring.tokens import PairEncoder

PATH = "/v1/logits/tokenize"  # under /v1, so that --api-key guards it
_MAX_BYTES, _MAX_PAIRS = 8 << 20, 1024


async def serve(request: Request) -> Response:
    """Takes `model` and `pairs` of a prompt and a completion or null. Gives each pair's
    `token_ids`, and `start`: the position of the completion's first token.
    """
    state = request.app.state
    try:
        model, pairs = _read(await _body(request))
        handler = state.serving_tokenization
        encoder = PairEncoder(handler.renderer.get_tokenizer)
        for prompt, _ in pairs:
            if isinstance(prompt, inputs.Chat) and prompt not in encoder.rendered:
                rendered = await handler.create_tokenize(_chat_request(model, prompt), request)
                if hasattr(rendered, "error"):
                    return JSONResponse(rendered.model_dump(), rendered.error.code)
                encoder.rendered[prompt] = rendered.tokens
        encoded = await asyncio.to_thread(lambda: [encoder.encode(*pair) for pair in pairs])
        _check_operators_limit(max(len(each.ids) for each in encoded), state.args)
    except ValueError as error:
        reply = state.serving_tokenization.create_error_response(str(error))
        return JSONResponse(reply.model_dump(), HTTPStatus.BAD_REQUEST)
    results = [{"token_ids": each.ids, "start": each.start} for each in encoded]
    content = orjson.dumps({"pairs": results}, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(content, media_type="application/json")


async def _body(request: Request) -> bytearray:
    body, size = bytearray(), 0
    async for piece in request.stream():  # to its end, or the client would not get the refusal
        if (size := size + len(piece)) <= _MAX_BYTES:
            body += piece
    if size > _MAX_BYTES:
        raise ValueError(
            f"The text takes {size:,} bytes, and a server tokenizes at most {_MAX_BYTES:,} at "
            "once. Tokenize it yourself, and give the ids."
        )
    return body


def _read(body: bytearray) -> tuple[Any, list[tuple[inputs.Prompt, inputs.Completion | None]]]:
    if not isinstance(fields := orjson.loads(body), dict):
        refuse("The body", "a JSON object", fields)
    check_names(fields, ("model", "pairs"), "body")
    pairs = fields.get("pairs")
    is_list = isinstance(pairs, list) and 0 < len(pairs) <= _MAX_PAIRS
    if not is_list or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs or ()):
        refuse("pairs", f"a list of 1 to {_MAX_PAIRS:,} [prompt, completion or null]", pairs)
    return fields.get("model"), [
        (inputs.read_prompt(prompt), None if text is None else inputs.read_completion(text))
        for prompt, text in pairs or ()
    ]


def _chat_request(model: Any, chat: inputs.Chat) -> Any:
    from vllm.entrypoints.serve.tokenize.protocol import TokenizeChatRequest

    return TokenizeChatRequest(model=model, messages=chat.messages())


def _check_operators_limit(count: int, args: Any) -> None:
    if (limit := versions.chosen_tokenize_limit(args)) and count > limit:
        raise OptionError(
            "The text",
            f"has {count:,} tokens, and this server's max_tokenize_tokens is {limit:,}. "
            "Tokenize it yourself, and give the ids.",
        )
