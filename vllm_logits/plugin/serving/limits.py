"""The limits on one reply's size, and on the sum of all replies in flight."""

import asyncio
import contextlib
import gc
import math
from http import HTTPStatus
from typing import Any

from vllm_logits.arrays import AGGREGATES
from vllm_logits.memory import format_bytes, return_freed_memory
from vllm_logits.plugin.frontend import admit
from vllm_logits.plugin.serving.metrics import metrics
from vllm_logits.protocol import wire
from vllm_logits.request import cost
from vllm_logits.request.columns import columns
from vllm_logits.request.settings import Settings

MAX_BODY_BYTES = 8 << 20  # Our own routes refuse a request whose body is longer than this.
_CHUNK_OVERHEAD = 700  # A stream repeats this many bytes of names and shapes for each token.
_TRIM_AFTER_BYTES, _IDLE_SECONDS, _CLOSING_SECONDS = 32 << 20, 1.0, 0.1


class Refused(Exception):
    """A well-formed request cannot be served. `reason` is its label in the counter of refusals."""

    def __init__(self, message: str, status: HTTPStatus, reason: str = "invalid") -> None:
        super().__init__(message)
        self.status, self.reason = status, reason


class InflightBudget:
    """Counts the bytes that are reserved for replies that this process has not sent yet."""

    def __init__(self) -> None:
        self._reserved = 0
        self._untrimmed = 0  # This much was released since memory last went back to the system.

    def reserve(self, size: int, settings: Settings, cleanup: contextlib.ExitStack) -> None:
        """Reserves `size` bytes until `cleanup` closes, or refuses the request with a 429."""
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
        cleanup.callback(self._release, size)

    def _release(self, size: int) -> None:
        self._reserved -= size
        metrics().inflight.set(self._reserved)
        self._untrimmed += size
        if not self._reserved and self._untrimmed > _TRIM_AFTER_BYTES:
            loop = asyncio.get_running_loop()
            loop.call_later(_IDLE_SECONDS, self._trim_if_idle, self._untrimmed)

    def _trim_if_idle(self, untrimmed: int) -> None:
        """Returns freed memory to the system. A busy server keeps it, as fresh pages are slow."""
        if not self._reserved and self._untrimmed == untrimmed:
            self._untrimmed = 0
            # Starlette leaves the last chunk of an abandoned stream in a reference cycle, with a
            # generator that the event loop then has to close.
            gc.collect()
            loop = asyncio.get_running_loop()
            loop.call_later(_CLOSING_SECONDS, loop.run_in_executor, None, return_freed_memory)


BUDGET = InflightBudget()


def wire_size(specs: cost.Specs, encoding: str, prompt_copies: int) -> tuple[list[cost.Cost], int]:
    """Returns the cost of each array of the results, and the most bytes that all take encoded.
    A reply repeats each prompt's rows `prompt_copies` times.
    """
    arrays, size = [], 0
    for array in admit.costs(specs):
        if array.of_prompt:
            array = array._replace(rows=array.rows * prompt_copies)
        arrays.append(array)
        values = array.rows * math.prod(array.column.shape)
        size += wire.most_bytes(array.column.dtype, values, array.encoding or encoding)
    for spec, n in specs:
        for part in spec.parts.values():
            if part.source != "prompt" and spec.destination == "stream":
                # Each token's chunk also has a whole copy of any aggregate, such as `pooled`.
                own = columns(part.view.wanted, part.head)
                whole = (column for name, column in own.items() if name in AGGREGATES)
                extra = sum(wire.most_bytes(x.dtype, math.prod(x.shape), encoding) for x in whole)
                size += n * part.view.num_rows * (_CHUNK_OVERHEAD + extra)
    return arrays, size


def check_reply_size(
    specs: cost.Specs, settings: Settings, encoding: str, copies: int = 1, has_binary: bool = False
) -> int:
    """Returns the size that `wire_size` gives, and refuses the request if that exceeds a limit.
    `has_binary` says whether the server has the binary encoding, which the refusal then suggests.
    """
    arrays, size = wire_size(specs, encoding, copies)
    advice = "use binary or raise" if has_binary and encoding != "binary" else "raise"
    for name in ("max_request_bytes", "max_inflight_bytes"):
        if size > (limit := getattr(settings, name)):
            cause = cost.too_large(
                arrays,
                f"the whole reply can reach {format_bytes(size)} as {encoding}, and the limit is "
                f"{format_bytes(limit)}",
                f"{advice} {name}",
            )
            raise Refused(str(cause), HTTPStatus.BAD_REQUEST, "too_large")
    return size


def check_host_memory(specs: cost.Specs, config: Any) -> None:
    """Refuses results that do not fit in RAM. A temporary shortage is a 429, so clients retry."""
    try:
        admit.check_host_memory(specs, config)
    except cost.ShortOfMemory as error:
        raise Refused(str(error), HTTPStatus.TOO_MANY_REQUESTS, "busy") from None
