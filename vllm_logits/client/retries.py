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
from dataclasses import dataclass
from typing import Generic, TypeVar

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

Say = Callable[[str], None]
_T = TypeVar("_T")


def is_bad_input(error: ServerError) -> bool:
    """Whether the server has refused what a prompt holds, or its size."""
    return error.status in (400, 413, 422)


def is_final(error: ServerError) -> bool:
    """Whether the same server would refuse the same request again."""
    return 400 <= (error.status or 0) < 500 and error.status not in _OVERLOADED


class Backoff:
    """Counts the tries of one request.

    A 503 is not retried if we `can_halve` the request's prompts, as their number may be the cause.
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


@dataclass
class Splitter(Generic[_T]):
    """Halves a failed request until each refused entry is alone, so that the others still run.

    That also finds the server's limit on prompts in a request, which the client cannot look up.

    Attributes:
        send: Sends a batch of entries as one request, and keeps the results.
        refuse: Receives each refused entry with its error. It may raise an error, to give up.
        refusals: How many entries have been refused so far.
    """

    send: Callable[[list[_T]], Awaitable[None]]
    refuse: Callable[[_T, ServerError], Awaitable[None]]
    refusals: int = 0
    _most_entries: float = math.inf

    async def run(self, *batches: list[_T]) -> None:
        """Tries each batch before it halves any, so that the good prompts get through first."""
        to_halve: list[tuple[list[_T], ServerError | None]] = []
        for batch in batches:
            if len(batch) > self._most_entries:
                to_halve.append((batch, None))
            elif (error := await self._try(batch)) is not None:
                to_halve.append((batch, error))
        for batch, error in to_halve:
            refusals, middle = self.refusals, (len(batch) + 1) // 2
            await self.run(batch[:middle], batch[middle:])
            # If both halves passed, the size was the cause. But a full queue is no lasting limit.
            if error and error.status != _QUEUE_FULL and self.refusals == refusals:
                self._most_entries = min(self._most_entries, middle)

    async def _try(self, batch: list[_T]) -> ServerError | None:
        """Sends a batch, and returns its error if it should be halved."""
        try:
            await self.send(batch)
        except ServerError as error:
            is_refusal = is_bad_input(error) or error.code in FAILED_IN_ENGINE
            # A proxy may turn a refusal into a 500, and a server with a short queue answers 503.
            may_be_size = (error.status or 0) >= 500 and error.status not in _OVERLOADED
            if len(batch) > 1 and error.code == Code.TIMED_OUT:
                self._most_entries = 1  # Each round of halving would wait out the timeout again.
                return error
            if len(batch) > 1 and (is_refusal or may_be_size):
                return error
            if not is_refusal:
                raise
            self.refusals += 1
            await self.refuse(batch[0], error)
        return None


class Waiter:
    """Repeats work while its server is down or overloaded. Concurrent calls share one deadline.

    Until some work has succeeded, it waits only for overload, since the address may be wrong.

    Args:
        say: Tells the user that a wait has begun.
        is_dynamo: Dynamo's front end also answers 404 while a model has no worker.
    """

    def __init__(self, say: Say = logger.warning, is_dynamo: bool = False) -> None:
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
