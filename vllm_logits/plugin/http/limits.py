"""The limits on one reply's size, and on all replies in flight."""

import asyncio
import math
from http import HTTPStatus

from vllm_logits import wire
from vllm_logits.memory import format_bytes, return_freed_memory
from vllm_logits.plugin.front import budget
from vllm_logits.plugin.front.settings import Settings
from vllm_logits.plugin.http.metrics import metrics
from vllm_logits.plugin.spec import PROMPT_PARTS

_CHUNK_OVERHEAD = 700  # the names and shapes that a stream repeats for each token
_TRIM_AFTER_BYTES, _IDLE_SECONDS = 32 << 20, 1.0


class Refused(Exception):
    """A refusal that is not about a malformed option. `reason` labels its counter."""

    def __init__(self, message: str, status: HTTPStatus, reason: str) -> None:
        super().__init__(message)
        self.status, self.reason = status, reason


class InFlight:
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
            asyncio.get_running_loop().run_in_executor(None, return_freed_memory)


def worst_case(
    asked: budget.Asked, settings: Settings, encoding: str, streamed: bool, prompt_copies: int
) -> int:
    """The most that the results can take on the wire. Refuses more than a request may have."""
    arrays, size = [], 0
    for cost in budget.costs(asked):
        if cost.part in PROMPT_PARTS:
            cost = cost._replace(rows=cost.rows * prompt_copies)
        arrays.append(cost)
        size += wire.most_bytes(
            cost.column.dtype, cost.rows * math.prod(cost.column.shape), encoding
        )
    for spec, n in asked:
        if spec.legacy_part:
            values = prompt_copies * spec.prompt_len * (spec.vocab_size + 1)
            size += wire.most_bytes(spec.dtype, values, "json")
        for part in spec.views.keys() - PROMPT_PARTS if streamed else ():
            pooled = spec.pooled(part)  # each chunk has its own
            extra = wire.most_bytes(pooled.dtype, spec.vocab_size, encoding) if pooled else 0
            size += n * spec.max_tokens * (_CHUNK_OVERHEAD + extra)
    for name in ("max_request_bytes", "max_inflight_bytes"):
        if size > (limit := getattr(settings, name)):
            cause = budget.too_large(
                arrays,
                f"the whole reply can reach {format_bytes(size)} as {encoding}, and the limit is "
                f"{format_bytes(limit)}",
                f"raise {name}" if encoding == "binary" else f"use binary or raise {name}",
            )
            raise Refused(str(cause), HTTPStatus.BAD_REQUEST, "too_large")
    return size
