"""The one policy for failed requests. A failure meets up to three remedies, in this order:

1. Backoff. The transport sends the same request again, for some seconds (`Backoff`).
2. Halving. A request of several prompts is split, to find the refused prompts and the server's
   limits (`Splitter`).
3. Waiting. A long job outlasts an outage or a restart of its server (`Waiter`). A plain `Client`
   does not do this.
"""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable
from typing import Generic, Protocol, Self, TypeVar

from vllm_logits.client.errors import ServerError
from vllm_logits.protocol.errors import FAILED_IN_ENGINE, Code

logger = logging.getLogger(__name__)

_FIRST_DELAY, _LONGEST_DELAY = 0.5, 30.0
# This is less than the half hour after which training processes stop waiting for each other.
PATIENCE_SECONDS = 20 * 60
_PAUSE_SECONDS = 3
# A server that is shutting down also fails requests in other ways, but not for long.
_OTHER_FAILURES = 3

_OVERLOADED = (429, 529)  # Dynamo uses 529.
_QUEUE_FULL = 503
_DOWN = (502, 503, 504)


def is_bad_input(error: ServerError) -> bool:
    """Whether the server has refused what a prompt holds, or its size."""
    return error.status in (400, 413, 422)


def is_final(error: ServerError) -> bool:
    """Whether the same server would refuse the same request again."""
    return 400 <= (error.status or 0) < 500 and error.status not in _OVERLOADED


class Backoff:
    """Counts the tries of one request.

    If the caller `can_halve` the request, a 503 is not retried, as its size may be the cause.
    """

    def __init__(self, max_retries: int, can_halve: bool) -> None:
        self._max_retries, self._failures = max_retries, 0
        self._retried = _OVERLOADED if can_halve else (*_OVERLOADED, _QUEUE_FULL)

    def allows(self, error: ServerError) -> bool:
        is_passing = error.code == Code.UNREACHABLE or error.status in self._retried
        return is_passing and self._failures < self._max_retries

    async def pause(self, retry_after: float) -> None:
        delay = max(_FIRST_DELAY * 2**self._failures, retry_after) * random.uniform(1, 1.25)
        await asyncio.sleep(min(delay, _LONGEST_DELAY))

    def count(self, error: ServerError, others_succeeded: bool) -> None:
        """Overload does not use up a try while this client's other requests are getting through."""
        self._failures += not (error.status in _OVERLOADED and others_succeeded)


class Sendable(Protocol):
    """One entry of a request. It serves the prompts at `indexes` in the caller's list."""

    indexes: list[int]

    def halves(self) -> list[Self]:
        """Splits an entry that serves several prompts."""


_E = TypeVar("_E", bound=Sendable)
_T = TypeVar("_T")


class Splitter(Generic[_E]):
    """Halves a failed request until each refused prompt is alone, so that the others still run.

    That also finds the server's limit on prompts in a request, which the client cannot look up.

    Args:
        send: Sends one request, and keeps its results.
        refused: Receives the error of each refused prompt, by index.
        after_refusal: Is called after each refusal. It may raise an error, to give up.
    """

    def __init__(
        self,
        send: Callable[[list[_E]], Awaitable[None]],
        refused: dict[int, ServerError],
        after_refusal: Callable[[], None] = lambda: None,
    ) -> None:
        self._send, self._refused, self._after_refusal = send, refused, after_refusal
        self._most_entries = math.inf

    async def send(self, *batches: list[_E]) -> None:
        """Tries each batch before it halves any, so that the good prompts get through first."""
        to_halve: list[tuple[list[_E], ServerError | None]] = []
        for whole in batches:
            # Once a window of a text is refused, its other windows are not sent.
            batch = [entry for entry in whole if entry.indexes[0] not in self._refused]
            if len(batch) > self._most_entries:
                to_halve.append((batch, None))
            elif batch and (error := await self._try(batch)) is not None:
                to_halve.append((batch, error))
        for batch, error in to_halve:
            if len(batch) == 1:
                await self.send(*([half] for half in batch[0].halves()))
                continue
            refused_before, middle = len(self._refused), (len(batch) + 1) // 2
            await self.send(batch[:middle], batch[middle:])
            # If both halves passed, the size was the cause. But a full queue is no lasting limit.
            if error and error.status != _QUEUE_FULL and len(self._refused) == refused_before:
                self._most_entries = min(self._most_entries, middle)

    async def _try(self, batch: list[_E]) -> ServerError | None:
        """Sends a batch, and returns its error if it should be halved."""
        try:
            await self._send(batch)
        except ServerError as error:
            if len(batch) > 1 and error.code == Code.TIMED_OUT:
                self._most_entries = 1  # Each round of halving would wait out the timeout again.
                return error
            # A proxy may turn a refusal into a 500, and a server with a short queue answers 503.
            if len(batch) > 1 and (error.status or 0) >= 500 and error.status not in _OVERLOADED:
                return error
            if not (is_bad_input(error) or error.code in FAILED_IN_ENGINE):
                raise
            first, *others = (index for entry in batch for index in entry.indexes)
            if others:
                return error
            self._refused.setdefault(first, error)
            self._after_refusal()
        return None


class Waiter:
    """Repeats work while its server is down or overloaded. Concurrent calls share one deadline.

    Until some work has succeeded, it waits only for overload, since the address may be wrong.

    Args:
        say: Tells the user that a wait has begun.
        is_dynamo: Dynamo's front end also answers 404 while a model has no worker.
    """

    def __init__(
        self, say: Callable[[str], None] = logger.warning, is_dynamo: bool = False
    ) -> None:
        self._awaited = (*_OVERLOADED, *_DOWN, *[404] * is_dynamo)
        self._say, self._has_succeeded = say, False
        self._deadline: float | None = None

    async def wait_for(self, work: Callable[[], Awaitable[_T]]) -> _T:
        failures, is_late = 0, False
        try:
            while True:
                try:
                    result = await work()
                    self._has_succeeded = True
                    return result
                except ServerError as error:
                    if error.status not in _OVERLOADED and not self._has_succeeded:
                        raise
                    if error.code != Code.UNREACHABLE and error.status not in self._awaited:
                        failures += 1
                        if is_final(error) or failures > _OTHER_FAILURES:
                            raise
                    if is_late := self._is_late(error):
                        raise
                await asyncio.sleep(_PAUSE_SECONDS)
        finally:
            if not is_late:  # A missed deadline stays, so that queued work does not wait again.
                self._deadline = None

    def _is_late(self, error: ServerError) -> bool:
        if self._deadline is None:
            self._deadline = time.monotonic() + PATIENCE_SECONDS
            self._say(f"{error} Trying again, for up to {PATIENCE_SECONDS} s.")
        return time.monotonic() > self._deadline
