"""Tokenizes texts and chats for our client, many at a time.

vLLM's `/tokenize` takes one text per request, and cannot say which tokens belong to a completion.

Inputs go by size to one of three lanes, each of which is one thread. So a short text never waits
for a long one, and only one long text at a time takes memory, which is many times its own size.
"""

import asyncio
import bisect
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm_logits.checks import OptionError, refuse
from vllm_logits.tokens import Encoder, Input
from vllm_logits.tokens.inputs import is_messages

ADVICE = "Tokenize it yourself, and give the ids."
_MAX_PAIRS = 1024
_LANE_BOUNDS = (32 << 10, 512 << 10)  # The first two lanes take jobs of up to this many characters.
_LANES = [ThreadPoolExecutor(1) for _ in range(len(_LANE_BOUNDS) + 1)]


async def encode_pairs(encoder: Encoder, pairs: Any, limit: int | None = None) -> dict[str, Any]:
    """Returns `Tokens.to_json()` for each `Input.to_json()` in `pairs`. Refuses an input of more
    than `limit` tokens. If it is cancelled, only the job that is already running is finished.
    """
    is_list = isinstance(pairs, list) and 0 < len(pairs) <= _MAX_PAIRS
    if not is_list or not all(isinstance(pair, list) and len(pair) in (2, 3) for pair in pairs):
        refuse("pairs", f"a list of 1 to {_MAX_PAIRS:,} [prompt, completion, options]", pairs)

    encoded = []
    # A request queues one job at a time, so requests take turns in a lane.
    for size, job in _jobs(pairs):
        lane = bisect.bisect_left(_LANE_BOUNDS, size)
        encode = functools.partial(_encode, _encoder_of_lane(encoder, lane), limit)
        encoded += await asyncio.wrap_future(_LANES[lane].submit(list, map(encode, job)))
    return {"pairs": encoded}


def _jobs(pairs: list[Any]) -> Iterator[tuple[int, list[Any]]]:
    """Yields each job's size and pairs, in order. Short pairs share a job, and others go alone."""
    job: list[Any] = []
    total = 0
    for pair in pairs:
        size = len(str(pair))
        if job and total + size > _LANE_BOUNDS[0]:
            yield total, job
            job, total = [], 0
        job.append(pair)
        total += size
    yield total, job


@functools.cache
def _encoder_of_lane(encoder: Encoder, lane: int) -> Encoder:
    return encoder.for_another_thread()


def _encode(encoder: Encoder, limit: int | None, pair: list[Any]) -> dict[str, Any]:
    given = Input.read(*pair)
    # A text with far too many characters is refused without the cost of tokenizing it.
    if limit is not None and (length := _num_characters(given)):
        _check_limit(length // encoder.texts.tokenizer.max_chars_per_token, limit)
    _check_limit(len((tokens := encoder(given)).ids), limit)
    return tokens.to_json()


def _num_characters(given: Input) -> int:
    contents: list[Any] = [given.prompt, given.completion]
    for messages in filter(is_messages, contents[:2]):
        contents += [each.get("content") for each in messages if isinstance(each, dict)]
    return sum(len(each) for each in contents if isinstance(each, str))


def _check_limit(count: int, limit: int | None) -> None:
    if limit is not None and count > limit:
        problem = f"has more tokens than this server's max_tokenize_tokens, which is {limit:,}."
        raise OptionError("The text", f"{problem} {ADVICE}")
