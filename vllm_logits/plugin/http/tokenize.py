"""The route by which our client has texts and chats tokenized, many at a time.

vLLM's `/tokenize` takes one text a request, and cannot say which tokens are a completion's.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from vllm_logits.checks import OptionError, refuse
from vllm_logits.plugin import chat_renderer, versions
from vllm_logits.plugin.http import own_routes
from vllm_logits.tokens import Encoder, Input
from vllm_logits.tokens.inputs import is_messages

PATH = "/v1/logits/tokenize"
_MAX_PAIRS = 1024
_THREAD = ThreadPoolExecutor(1)  # one, since a long text takes many times its size to tokenize


async def serve(request: Request) -> Response:
    """Takes `model`, and `pairs` as `Input.to_json` writes them. Gives each one's `Tokens`."""
    state = request.app.state
    handler = state.serving_tokenization
    if not hasattr(state, "logits_encoder"):
        state.logits_encoder = chat_renderer.encoder_of_server(handler.online_renderer)
    # vLLM's default limit is below the length of common texts for perplexity.
    limit = versions.chosen_tokenize_limit(state.args)
    try:
        fields = await own_routes.read_fields(request, ["model", "pairs"])
        if (unknown := await handler._check_model(_naming(fields.get("model")))) is not None:
            return JSONResponse(unknown.model_dump(), unknown.error.code)
        answer = await encode_pairs(state.logits_encoder, fields.get("pairs"), limit)
    except own_routes.TooLong as error:
        return own_routes.refusal(
            f"The text takes {error.size:,} bytes as JSON, and a server tokenizes at most "
            f"{own_routes.MAX_BYTES:,} at once. Tokenize it yourself, and give the ids."
        )
    except ValueError as error:
        return own_routes.refusal(str(error))
    return own_routes.answer(answer)


async def encode_pairs(encoder: Encoder, pairs: Any, limit: int | None = None) -> dict[str, Any]:
    is_list = isinstance(pairs, list) and 0 < len(pairs) <= _MAX_PAIRS
    if not is_list or not all(isinstance(pair, list) and len(pair) in (2, 3) for pair in pairs):
        refuse("pairs", f"a list of 1 to {_MAX_PAIRS:,} [prompt, completion, options]", pairs)

    def encode(pair: list[Any]) -> dict[str, Any]:
        given = Input.read(*pair)
        if limit is not None and (length := _num_characters(given)):  # before the work
            _check_limit(length // encoder.texts.tokenizer.max_chars_per_token, limit)
        _check_limit(len((tokens := encoder(given)).ids), limit)
        return tokens.to_json()

    return {"pairs": await asyncio.wrap_future(_THREAD.submit(list, map(encode, pairs)))}


def _num_characters(given: Input) -> int:
    contents: list[Any] = [given.prompt, given.completion]
    for messages in filter(is_messages, contents[:2]):
        contents += [each.get("content") for each in messages if isinstance(each, dict)]
    return sum(len(each) for each in contents if isinstance(each, str))


def _naming(model: Any) -> Any:
    """Returns a request by which vLLM can check the model's name."""
    from vllm.entrypoints.serve.tokenize.protocol import TokenizeChatRequest

    return TokenizeChatRequest(model=model, messages=[])


def _check_limit(count: int, limit: int | None) -> None:
    if limit is not None and count > limit:
        raise OptionError(
            "The text",
            f"has more tokens than this server's max_tokenize_tokens, which is {limit:,}. "
            "Tokenize it yourself, and give the ids.",
        )
