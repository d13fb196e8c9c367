"""Runs the requests of a call that has many prompts, and finds which prompts a server refuses."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Generic, Protocol, Self, TypeVar

from tqdm.auto import tqdm

from vllm_logits.client.errors import OVERLOADED, BadRequest, ServerError, Silent, blames_a_prompt
from vllm_logits.scoring.inputs import MIN_PROMPTS_FOR_BAR

_MOST_SLOTS = 4  # of `max_concurrency`, which one request takes for its prompts
# A long call ends after this many refusals and no success, as their cause is then common to all.
_MOST_REFUSALS, _LONG_CALL = 32, 256


class Sendable(Protocol):
    """A part of a request, which serves the prompts with these indexes in the caller's list."""

    indexes: list[int]

    def halves(self) -> list[Self]:
        """Called only if it serves several prompts."""


@dataclass(slots=True)
class Entry:
    """A prompt or a conversation to send."""

    value: Any
    indexes: list[int]

    def halves(self) -> list["Entry"]:
        return [self]


_E = TypeVar("_E", bound=Sendable)
_R = TypeVar("_R")
Send = Callable[[list[_E]], Awaitable[None]]


class ListCall(Generic[_R]):
    """A failed request is halved until the refused prompts are alone, and the others go on.

    That also finds what a server's limits allow, which the client cannot know beforehand.

    Attributes:
        refused: The error of each prompt that has been refused so far, by index.
    """

    def __init__(
        self, completed: dict[int, _R], count: int, concurrency: int, progress: bool
    ) -> None:
        """Whoever sends the requests puts their results into `completed`."""
        self._completed, self._count, self._concurrency = completed, count, concurrency
        self.refused: dict[int, ServerError] = {}
        self._has_succeeded, self._refused_before = False, 0  # of the current `run`
        self._most_entries = float("inf")  # that the server has been found to take at once
        hidden = not progress or count < MIN_PROMPTS_FOR_BAR
        self._bar = tqdm(total=count, unit="prompt", disable=hidden)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._bar.close()
        if isinstance(error, ServerError):
            error.completed = dict(sorted(self._completed.items()))

    async def run(self, batches: Iterable[list[_E]], send: Send[_E]) -> None:
        slots = asyncio.Semaphore(self._concurrency)
        self._has_succeeded, self._most_entries = False, float("inf")
        self._refused_before = len(self.refused)

        async def one(batch: list[_E], taken: int) -> None:
            await self._send_all([batch], send)
            for _ in range(taken):
                slots.release()

        try:
            async with asyncio.TaskGroup() as requests:
                for batch in batches:
                    for _ in range(taken := min(len(batch), _MOST_SLOTS, self._concurrency)):
                        await slots.acquire()
                    requests.create_task(one(batch, taken))
        except ExceptionGroup as group:
            raise group.exceptions[0] from group.exceptions[0].__cause__

    def refuse(self, index: int, error: ValueError | ServerError) -> None:
        refusal = error if isinstance(error, ServerError) else BadRequest(str(error))
        self.refused.setdefault(index, refusal)
        self._bar.set_postfix(refused=len(self.refused), refresh=False)

    def results(self) -> list[_R]:
        if self.refused:
            raise self._first_refusal("all the others")
        return [self._completed[index] for index in range(self._count)]

    async def _send_all(self, batches: list[list[_E]], send: Send[_E]) -> None:
        """Tries each before it halves any, so that the good prompts get through first."""
        to_halve: list[tuple[list[_E], ServerError | None]] = []
        for whole in batches:
            # Further windows of a text that is already refused are left out.
            batch = [entry for entry in whole if entry.indexes[0] not in self.refused]
            if len(batch) > self._most_entries:
                to_halve.append((batch, None))
            elif batch and (error := await self._try(batch, send)) is not None:
                to_halve.append((batch, error))
        for batch, error in to_halve:
            refused, middle = len(self.refused), (len(batch) + 1) // 2
            halves = [batch[:middle], batch[middle:]]
            await self._send_all(halves if halves[1] else [[x] for x in batch[0].halves()], send)
            # If both halves passed, the size was the cause. A full queue (503) does not last.
            is_limit = error and halves[1] and error.status != HTTPStatus.SERVICE_UNAVAILABLE
            if is_limit and len(self.refused) == refused:
                self._most_entries = min(self._most_entries, middle)

    async def _try(self, batch: list[_E], send: Send[_E]) -> ServerError | None:
        """Returns the error if the batch should be halved. Records the refusal of a lone prompt,
        and raises any other error.
        """
        try:
            await send(batch)
        except ServerError as error:
            first, *others = (index for entry in batch for index in entry.indexes)
            if len(batch) > 1 and isinstance(error, Silent):
                self._most_entries = 1  # halving would wait as long again at each step
                return error
            # A proxy may turn a refusal into a 500, and a server with a short queue answers 503.
            may_be_size = (error.status or 0) >= 500 and error.status not in OVERLOADED
            if (len(batch) > 1 and may_be_size) or (others and blames_a_prompt(error)):
                return error
            if not blames_a_prompt(error):
                more = f" and {len(others):,} more" if others else ""
                error.add_note(f"This was prompt {first}{more}; .completed holds what had arrived.")
                raise
            self.refuse(first, error)
            refusals = len(self.refused) - self._refused_before
            if refusals >= _MOST_REFUSALS and not self._has_succeeded and self._count > _LONG_CALL:
                cause = f"nothing: the call ended after {_MOST_REFUSALS} refusals and no success"
                raise self._first_refusal(cause) from None
        else:
            self._has_succeeded = True
            self._bar.update(len(self._completed) - self._bar.n)
        return None

    def _first_refusal(self, held: str) -> ServerError:
        first, *others = sorted(self.refused)
        more = ""
        if others:
            listed = ", ".join(map(str, others[:10])) + ", ..." * (len(others) > 10)
            more = f", and {len(others):,} more failed ({listed})"
        error = self.refused[first]
        error.__notes__ = [f"This was prompt {first}{more}; .completed holds {held}."]
        return error
