"""The limits on one reply's size, and on all replies in flight."""

import asyncio
import gc
import math
from http import HTTPStatus
from typing import Any

from vllm_logits.memory import format_bytes, return_freed_memory
from vllm_logits.plugin.frontend import admit
from vllm_logits.plugin.serving.metrics import metrics
from vllm_logits.protocol import wire
from vllm_logits.request import cost
from vllm_logits.request.columns import columns
from vllm_logits.request.settings import Settings

_CHUNK_OVERHEAD = 700  # the names and shapes that a stream repeats for each token
_TRIM_AFTER_BYTES, _IDLE_SECONDS, _CLOSING_SECONDS = 32 << 20, 1.0, 0.1


class Refused(Exception):
    """A refusal that is not about a malformed option. `reason` labels its counter."""

    def __init__(self, message: str, status: HTTPStatus, reason: str) -> None:
        super().__init__(message)
        self.status, self.reason = status, reason


class InflightBudget:
    """The bytes promised to requests whose replies are not out yet, in this server process."""

    def __init__(self) -> None:
        self._reserved = 0
        self._untrimmed = 0

    def reserve(self, size: int, settings: Settings) -> None:
        if self._reserved + size > settings.max_inflight_bytes:
            limit = format_bytes(settings.max_inflight_bytes)
            raise Refused(
                f"This request's logits may take {format_bytes(size)}, and others hold "
                f"{format_bytes(self._reserved)} of the {limit} "
                "for results in flight. Try again shortly, or raise max_inflight_bytes.",
                HTTPStatus.TOO_MANY_REQUESTS,
                "busy",
            )
        self._reserved += size
        metrics().inflight.set(self._reserved)

    def release(self, size: int) -> None:
        self._reserved -= size
        metrics().inflight.set(self._reserved)
        self._untrimmed += size
        if not self._reserved and self._untrimmed > _TRIM_AFTER_BYTES:
            asyncio.get_running_loop().call_later(
                _IDLE_SECONDS, self._trim_if_idle, self._untrimmed
            )

    def _trim_if_idle(self, untrimmed: int) -> None:
        """Not sooner: a busy server reuses the memory, and fresh pages are slow."""
        if not self._reserved and self._untrimmed == untrimmed:
            self._untrimmed = 0
            # Starlette leaves the last chunk of an abandoned stream in a reference cycle, with a
            # generator that the event loop then has to close.
            gc.collect()
            loop = asyncio.get_running_loop()
            loop.call_later(_CLOSING_SECONDS, loop.run_in_executor, None, return_freed_memory)


def wire_size(asked: cost.Asked, encoding: str, prompt_copies: int) -> tuple[list[cost.Cost], int]:
    """The results' arrays, and the most that they can take on the wire."""
    arrays, size = [], 0
    for array in admit.costs(asked):
        if array.of_prompt:
            array = array._replace(rows=array.rows * prompt_copies)
        arrays.append(array)
        values = array.rows * math.prod(array.column.shape)
        size += wire.most_bytes(array.column.dtype, values, array.encoding or encoding)
    for spec, n in asked:
        for part in spec.parts.values():
            if part.source != "prompt" and spec.destination == "stream":
                pooled = columns(part.view.wanted, part.head).get("pooled")  # in each chunk
                extra = wire.most_bytes(pooled.dtype, pooled.shape[0], encoding) if pooled else 0
                size += n * part.view.num_rows * (_CHUNK_OVERHEAD + extra)
    return arrays, size


def worst_case(
    asked: cost.Asked,
    settings: Settings,
    encoding: str,
    prompt_copies: int,
    offers_binary: bool = False,
) -> int:
    """That size. Refuses more than a request may have."""
    arrays, size = wire_size(asked, encoding, prompt_copies)
    for name in ("max_request_bytes", "max_inflight_bytes"):
        if size > (limit := getattr(settings, name)):
            cause = cost.too_large(
                arrays,
                f"the whole reply can reach {format_bytes(size)} as {encoding}, and the limit is "
                f"{format_bytes(limit)}",
                f"use binary or raise {name}" if offers_binary else f"raise {name}",
            )
            raise Refused(str(cause), HTTPStatus.BAD_REQUEST, "too_large")
    return size


def check_host_memory(asked: cost.Asked, config: Any) -> None:
    """A shortage that may pass is a 429, so that a client tries again."""
    try:
        admit.check_host_memory(asked, config)
    except cost.ShortOfMemory as error:
        raise Refused(str(error), HTTPStatus.TOO_MANY_REQUESTS, "busy") from None
