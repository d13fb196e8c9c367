"""The route by which our client has pairs and long texts tokenized, many at a time.

vLLM's `/tokenize` takes one text a request, and cannot say where a completion begins.
"""

import asyncio
import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import starmap
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from vllm_logits.checks import OptionError, refuse
from vllm_logits.plugin import versions
from vllm_logits.plugin.http import own_routes
from vllm_logits.scoring import inputs
from vllm_logits.scoring.tokens import PairEncoder, Tokens

PATH = "/v1/logits/tokenize"
_MAX_PAIRS = 1024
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
        fields = await own_routes.read_fields(request, ["model", "pairs"])
        model, pairs = fields.get("model"), read_pairs(fields.get("pairs"))
        for prompt, _ in pairs:
            if isinstance(prompt, inputs.Chat) and prompt not in encoder.rendered:
                rendered = await handler.create_tokenize(_chat_request(model, prompt), request)
                if hasattr(rendered, "error"):
                    return JSONResponse(rendered.model_dump(), rendered.error.code)
                encoder.rendered[prompt] = rendered.tokens
        answer = await encode_pairs(encode, pairs)
    except own_routes.TooLong as error:
        return own_routes.refusal(
            f"The text takes {error.size:,} bytes as JSON, and a server tokenizes at most "
            f"{own_routes.MAX_BYTES:,} at once. Tokenize it yourself, and give the ids."
        )
    except ValueError as error:
        return own_routes.refusal(str(error))
    return own_routes.answer(answer)


async def encode_pairs(encode: Callable[..., Tokens], pairs: list[Any]) -> dict[str, Any]:
    encoded = await asyncio.wrap_future(_THREAD.submit(list, starmap(encode, pairs)))
    return {"pairs": [{"token_ids": x.ids, "start": x.start} for x in encoded]}


def read_pairs(pairs: Any) -> list[tuple[inputs.Prompt, inputs.Completion | None]]:
    is_list = isinstance(pairs, list) and 0 < len(pairs) <= _MAX_PAIRS
    if not is_list or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs or ()):
        refuse("pairs", f"a list of 1 to {_MAX_PAIRS:,} [prompt, completion or null]", pairs)
    return [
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
