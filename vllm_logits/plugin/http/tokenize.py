"""The route by which our client has pairs and long texts tokenized, many at a time.

vLLM's `/tokenize` takes one text a request, and cannot say where a completion begins.
"""

import asyncio
import copy
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from itertools import starmap
from typing import Any

import orjson
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from vllm_logits.checks import OptionError, check_names, refuse
from vllm_logits.plugin import versions
from vllm_logits.scoring import inputs
from vllm_logits.scoring.tokens import PairEncoder, Tokens

PATH = "/v1/logits/tokenize"  # under /v1, so that --api-key guards it
_MAX_BYTES, _MAX_PAIRS = 8 << 20, 1024
_THREAD = ThreadPoolExecutor(1)  # one, since a long text takes many times its size to tokenize


async def serve(request: Request) -> Response:
    """Takes `model` and `pairs` of a prompt and a completion or null. Gives each pair's
    `token_ids`, and `start`: the position of the completion's first token.
    """
    handler = copy.copy(request.app.state.serving_tokenization)
    # vLLM's default limit is below the length of common texts for perplexity.
    limit = handler.max_tokenize_tokens = versions.chosen_tokenize_limit(request.app.state.args)
    encoder = PairEncoder(handler.renderer.get_tokenizer, handler.model_config.hf_config.model_type)

    def encode(prompt: inputs.Prompt, completion: inputs.Completion | None) -> Tokens:
        length = sum(len(each) for each in (prompt, completion) if isinstance(each, str))
        if length and limit is not None:  # before the work
            _check_limit(length // handler.renderer.get_tokenizer().max_chars_per_token, limit)
        _check_limit(len((tokens := encoder.encode(prompt, completion)).ids), limit)
        return tokens

    try:
        model, pairs = _read(await _body(request))
        for prompt, _ in pairs:
            if isinstance(prompt, inputs.Chat) and prompt not in encoder.rendered:
                rendered = await handler.create_tokenize(_chat_request(model, prompt), request)
                if hasattr(rendered, "error"):
                    return JSONResponse(rendered.model_dump(), rendered.error.code)
                encoder.rendered[prompt] = rendered.tokens
        encoded = await asyncio.wrap_future(_THREAD.submit(list, starmap(encode, pairs)))
    except ValueError as error:
        reply = handler.create_error_response(str(error))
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
            f"The text takes {size:,} bytes as JSON, and a server tokenizes at most "
            f"{_MAX_BYTES:,} at once. Tokenize it yourself, and give the ids."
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


def _check_limit(count: int, limit: int | None) -> None:
    if limit is not None and count > limit:
        raise OptionError(
            "The text",
            f"has more tokens than this server's max_tokenize_tokens, which is {limit:,}. "
            "Tokenize it yourself, and give the ids.",
        )
