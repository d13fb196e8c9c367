"""Packs prompts into HTTP requests of bounded size."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple, TypeVar

import torch

from vllm_logits.checks import is_integer
from vllm_logits.request.columns import HeadShape, result_bytes
from vllm_logits.request.id_lists import TokenIds
from vllm_logits.request.options import LogitsParams, View
from vllm_logits.request.spec import wanted_by
from vllm_logits.tokens import Input

MAX_PROMPTS = 256
_MAX_TOKENS = 8192  # This bounds how long a request takes, and how far the progress bar lags.
_MAX_BYTES = 16 << 20
_MAX_BYTES_TO_TOKENIZE = 1 << 20
_MOST_SLOTS = 4
_DEFAULT_MAX_TOKENS = 16  # This is the default of /v1/completions.

# These are estimates: of a token as text, and of an id and a log-probability as JSON.
_BYTES_PER_TOKEN, _BYTES_PER_ID, _BYTES_PER_LOGPROB = 4, 8, 40
# A client that does not know the model assumes a large one.
LARGE_HEAD = HeadShape.of(8192, 262_144, torch.float32, torch.float32)

_T = TypeVar("_T")


class Size(NamedTuple):
    """What one prompt adds to a request.

    Attributes:
        tokens: About how many tokens the engine computes for it.
        bytes: The most that it adds to the request and the reply together.
        is_text: Whether it is a text. A request holds either texts or lists of ids.
    """

    tokens: int
    bytes: int
    is_text: bool = False


def pack(
    entries: Iterable[_T],
    size_of: Callable[[_T], Size],
    max_prompts: int = MAX_PROMPTS,
    max_bytes: int = _MAX_BYTES,
) -> Iterator[list[_T]]:
    """Yields batches. Texts keep their order, as do lists of ids. A large prompt goes alone."""
    filling: dict[bool, tuple[list[_T], int, int]] = {}
    for entry in entries:
        size = size_of(entry)
        batch, tokens, bytes_ = filling.get(size.is_text, ([], 0, 0))
        tokens, bytes_ = tokens + size.tokens, bytes_ + size.bytes
        if batch and (len(batch) == max_prompts or tokens > _MAX_TOKENS or bytes_ > max_bytes):
            yield batch
            batch, tokens, bytes_ = [], size.tokens, size.bytes
        batch.append(entry)
        filling[size.is_text] = batch, tokens, bytes_
    yield from (batch for batch, _, _ in filling.values())


def pack_to_tokenize(inputs: Mapping[int, Input]) -> Iterator[list[int]]:
    """Takes inputs by index, and yields the indexes of each request to the route that tokenizes."""
    sizes = {index: Size(0, len(str(given).encode())) for index, given in inputs.items()}
    return pack(inputs, sizes.__getitem__, max_bytes=_MAX_BYTES_TO_TOKENIZE)


def slots_for(batch: Sized, max_concurrency: int) -> int:
    """Returns how many of a client's `max_concurrency` slots a request takes."""
    return min(len(batch), _MOST_SLOTS, max_concurrency)


def size_of_prompt(prompt: Any, view: View | None, head: HeadShape = LARGE_HEAD) -> Size:
    """Returns the size of a text or of token ids. A text has at most one token for each byte."""
    is_text = isinstance(prompt, str)
    most = len(prompt.encode()) if is_text else len(prompt)
    size = most * _BYTES_PER_ID
    if view is not None:
        rows = len(range(most)[view.start :])
        if view.spans is not None:
            rows = sum(stop - first for first, stop in view.spans)
        size += _view_bytes(view, rows + len(view.next_ids or ()), head)
    return Size(most // _BYTES_PER_TOKEN if is_text else most, size, is_text)


def size_of_generation(
    prompt: Any, params: LogitsParams, options: dict[str, Any], head: HeadShape = LARGE_HEAD
) -> Size:
    """Returns the size of a prompt with its answers. The server refuses malformed `options`."""
    n = options["n"] if is_integer(options.get("n")) else 1
    given = options.get("max_tokens")
    max_tokens = options["max_tokens"] if is_integer(given) else _DEFAULT_MAX_TOKENS
    tokens, size, is_text = size_of_prompt(prompt, params.prompt, head)
    for view in filter(None, (params.output, params.processed)):
        size += _view_bytes(view, max_tokens, head)
    if is_integer(options.get("logprobs")):
        size += max_tokens * options["logprobs"] * _BYTES_PER_LOGPROB
    return Size(tokens + n * max_tokens, n * size, is_text)


def _view_bytes(view: View, rows: int, head: HeadShape) -> int:
    """Returns the size of a view's result, plus that of the `gather` ids in the request."""
    each, once = result_bytes(wanted := wanted_by(view), head)
    lists = rows if isinstance(view.gather, TokenIds) else 1
    return rows * each + once + lists * wanted.gather * _BYTES_PER_ID
