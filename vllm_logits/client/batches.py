"""Packs the prompts of a call into requests of bounded size."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from vllm_logits.request.arrays import TokenIds
from vllm_logits.request.columns import Column, HeadShape, Wanted, row_bytes
from vllm_logits.request.options import View
from vllm_logits.request.spec import wanted_by

MAX_PROMPTS = 256
_MAX_TOKENS = 8192  # bounds how long a request waits, and how far the progress bar lags
_MAX_BYTES = 16 << 20
_BYTES_PER_TOKEN, _BYTES_PER_ID = 4, 8  # of typical text; of an id in JSON
# The client does not know the model, and so assumes a large one.
_HEAD = HeadShape(Column(torch.float32, (8192,)), Column(torch.float32, (262_144,)))

_T = TypeVar("_T")


class Size(NamedTuple):
    """A prompt's share of a request.

    Attributes:
        tokens: About how many the engine computes.
        bytes: The most that it adds to the request and its reply.
        is_text: A request holds texts or lists of ids, and not both.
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
    """Keeps the order among texts, and among lists of ids. A prompt past a bound goes alone."""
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


def several_prompts(views: list[dict[str, Any]] | None = None) -> dict[str, Any]:
    """What the ask of a request with several prompts must have.

    A server too old to know `views` refuses even a null, and so gets one prompt at a time. It
    would not refuse a list to which a prefill proxy has given the first prompt's cache.
    """
    return {"views": views}


def size_of_prompt(prompt: Any, view: View | None) -> Size:
    """A text has at most a token for each byte."""
    is_text = isinstance(prompt, str)
    most = len(prompt.encode()) if is_text else len(prompt)
    size = most * _BYTES_PER_ID
    if view is not None:
        rows = len(range(most)[view.start :]) + len(view.next_ids or ())
        if view.spans is not None:
            rows = sum(stop - first for first, stop in view.spans) + len(view.next_ids or ())
        size += result_bytes(view, rows)
    return Size(most // _BYTES_PER_TOKEN if is_text else most, size, is_text)


def result_bytes(view: View, rows: int) -> int:
    """With the ids of `gather`, which the request carries."""
    each, once = _bytes_of(wanted := wanted_by(view))
    lists = rows if isinstance(view.gather, TokenIds) else 1
    return rows * each + once + lists * wanted.gather * _BYTES_PER_ID


@functools.lru_cache(maxsize=256)
def _bytes_of(wanted: Wanted) -> tuple[int, int]:
    """For each row, and for the whole result."""
    sizes = dict(row_bytes(wanted, _HEAD))
    pooled = sizes.pop("pooled", 0)
    return sum(sizes.values()), pooled
