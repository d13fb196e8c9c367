"""The route by which our client has texts and chats tokenized, many at a time.

vLLM's `/tokenize` takes one text a request, and cannot say which tokens are a completion's.

Inputs are sorted by size into three lanes, each with one thread. So a short text never waits for a
long one, and only one long text at a time takes memory, which is many times its own size.
"""

import asyncio
import bisect
import functools
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from vllm_logits.checks import OptionError, refuse
from vllm_logits.plugin.compat import versions
from vllm_logits.plugin.frontend import chat_renderer
from vllm_logits.plugin.http import own_routes
from vllm_logits.plugin.http.field import FIELD_KEY
from vllm_logits.tokens import Encoder, Input
from vllm_logits.tokens.inputs import is_messages

PATH = "/v1/logits/tokenize"
_MAX_PAIRS = 1024
_LANE_BOUNDS = (32 << 10, 512 << 10)  # the most characters of an input in the first two lanes
_LANES = [ThreadPoolExecutor(1) for _ in range(len(_LANE_BOUNDS) + 1)]
_CLIENT_CLOSED = 499  # the status that access logs use for a client that has hung up


async def serve(request: Request) -> Response:
    """Takes `model`, and `pairs` as `Input.to_json` writes them. Gives each one's `Tokens`."""
    state = request.app.state
    handler = state.serving_tokenization
    if not hasattr(state, "logits_encoder"):
        state.logits_encoder = chat_renderer.encoder_of_server(handler.online_renderer)
    # vLLM's default limit is below the length of common texts for perplexity.
    limit = versions.chosen_tokenize_limit(state.args)
    request.scope[FIELD_KEY].claim()  # Otherwise a copy of the body is kept, however long it is.
    try:
        fields = await own_routes.read_fields(request, ["model", "pairs"])
        if (unknown := await handler._check_model(_naming(fields.get("model")))) is not None:
            return JSONResponse(unknown.model_dump(), unknown.error.code)
        work = encode_pairs(state.logits_encoder, fields.get("pairs"), limit)
        answer = await _while_connected(request, work)
    except ClientDisconnect:
        return Response(status_code=_CLIENT_CLOSED)
    except own_routes.TooLong as error:
        return own_routes.refusal(
            f"The text takes {error.size:,} bytes as JSON, and a server tokenizes at most "
            f"{own_routes.MAX_BYTES:,} at once. Tokenize it yourself, and give the ids."
        )
    except ValueError as error:
        return own_routes.refusal(str(error))
    return own_routes.answer(answer)


async def encode_pairs(encoder: Encoder, pairs: Any, limit: int | None = None) -> dict[str, Any]:
    """If this is cancelled, only the job that has begun is finished."""
    is_list = isinstance(pairs, list) and 0 < len(pairs) <= _MAX_PAIRS
    if not is_list or not all(isinstance(pair, list) and len(pair) in (2, 3) for pair in pairs):
        refuse("pairs", f"a list of 1 to {_MAX_PAIRS:,} [prompt, completion, options]", pairs)

    encoded = []
    # A request queues one job at a time, so requests take turns in a lane.
    for lane, job in _jobs(pairs):
        encode = functools.partial(_encode, _encoder_of_lane(encoder, lane), limit)
        encoded += await asyncio.wrap_future(_LANES[lane].submit(list, map(encode, job)))
    return {"pairs": encoded}


async def _while_connected(request: Request, work: Coroutine[Any, Any, Any]) -> Any:
    """Once the body has been read, the only message left is that the client has hung up."""
    tasks = working, _ = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        for task in tasks:
            task.cancel()


def _jobs(pairs: list[Any]) -> Iterator[tuple[int, list[Any]]]:
    """Yields each job's lane and pairs, in order. Short pairs share a job, and others go alone."""
    job: list[Any] = []
    total = 0
    for pair in pairs:
        size = len(str(pair))
        if job and total + size > _LANE_BOUNDS[0]:
            yield bisect.bisect_left(_LANE_BOUNDS, total), job
            job, total = [], 0
        job.append(pair)
        total += size
    yield bisect.bisect_left(_LANE_BOUNDS, total), job


@functools.cache
def _encoder_of_lane(encoder: Encoder, lane: int) -> Encoder:
    return encoder.for_another_thread()


def _encode(encoder: Encoder, limit: int | None, pair: list[Any]) -> dict[str, Any]:
    given = Input.read(*pair)
    if limit is not None and (length := _num_characters(given)):  # before the work
        _check_limit(length // encoder.texts.tokenizer.max_chars_per_token, limit)
    _check_limit(len((tokens := encoder(given)).ids), limit)
    return tokens.to_json()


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
