"""Runs the requests of a call that has many prompts, and finds which prompts a server refuses."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Generic, TypeVar

from tqdm.auto import tqdm

from vllm_logits.client.errors import BadRequest, ServerError, blames_a_prompt
from vllm_logits.scoring.plan import Request

_LONG_LIST = 32
_MOST_SLOTS = 4  # of `max_concurrency`, which one request takes for its prompts
_MOST_REFUSALS_IN_A_ROW = 32  # then the cause is likely to be common to all

_R = TypeVar("_R")


@dataclass(slots=True)
class Entry:
    """One prompt of a request, as `Request` is for `score`."""

    value: Any
    owners: list[int]


_E = TypeVar("_E", Entry, Request)


class ListCall(Generic[_R]):
    """A refused request is halved until the refused prompts are alone, and the others go on.

    That also finds what a server's limits allow, which the client cannot know beforehand.
    """

    def __init__(
        self, completed: dict[int, _R], count: int, concurrency: int, progress: bool
    ) -> None:
        """Whoever sends the requests puts their results into `completed`."""
        self._completed, self._count, self._concurrency = completed, count, concurrency
        self._refused: dict[int, ServerError] = {}
        self._refusals = self._refusals_in_a_row = 0
        self._most_entries = float("inf")  # that the server has been found to take at once
        self._bar = tqdm(total=count, unit="prompt", disable=not progress or count < _LONG_LIST)

    def __enter__(self) -> "ListCall[_R]":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._bar.close()
        if isinstance(error, ServerError):
            error.completed = self._completed

    async def run(
        self, batches: Iterable[list[_E]], send: Callable[[list[_E]], Awaitable[None]]
    ) -> None:
        slots = asyncio.Semaphore(self._concurrency)

        async def one(batch: list[_E], taken: int) -> None:
            await self._send(batch, send)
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
        self._refused.setdefault(index, refusal)
        self._bar.set_postfix(refused=len(self._refused), refresh=False)

    def results(self) -> list[_R]:
        if self._refused:
            raise self._first_refusal("all the others")
        return [self._completed[index] for index in range(self._count)]

    async def _send(self, batch: list[_E], send: Callable[[list[_E]], Awaitable[None]]) -> None:
        if self._refused and not (batch := [e for e in batch if e.owners[0] not in self._refused]):
            return  # further windows of a text that is already refused
        is_over_a_limit = False
        if len(batch) <= self._most_entries:
            try:
                await send(batch)
            except ServerError as error:
                if not self._may_halve(batch, error):
                    return
                is_over_a_limit = error.status in (400, 413) and len(batch) > 1
            else:
                self._refusals_in_a_row = 0
                self._bar.update(len(self._completed) - self._bar.n)
                return
        refusals = self._refusals
        for half in (halves := _halves(batch)):
            await self._send(half, send)
        if is_over_a_limit and self._refusals == refusals:
            self._most_entries = min(self._most_entries, len(halves[0]))

    def _may_halve(self, batch: list[_E], error: ServerError) -> bool:
        """Otherwise notes the refusal of a lone prompt, or ends the call."""
        owners = [index for entry in batch for index in entry.owners]
        # A server with a bound on its queue answers 503 to more prompts than that holds.
        is_queue_full = error.status == HTTPStatus.SERVICE_UNAVAILABLE and len(batch) > 1
        if not (blames_a_prompt(error) or is_queue_full):
            which = f"prompt {owners[0]}" + f" and {len(owners) - 1:,} more" * (len(owners) > 1)
            error.add_note(f"This was {which}; .completed holds what had arrived.")
            raise error
        if len(owners) > 1:
            return True
        self.refuse(owners[0], error)
        self._refusals, self._refusals_in_a_row = self._refusals + 1, self._refusals_in_a_row + 1
        if self._refusals_in_a_row == _MOST_REFUSALS_IN_A_ROW:
            raise self._first_refusal(
                f"what had arrived when {_MOST_REFUSALS_IN_A_ROW} refusals in a row ended the call"
            )
        return False

    def _first_refusal(self, held: str) -> ServerError:
        first, *others = sorted(self._refused)
        more = ""
        if others:
            listed = ", ".join(map(str, others[:10])) + ", ..." * (len(others) > 10)
            more = f", and {len(others):,} more failed ({listed})"
        error = self._refused[first]
        error.add_note(f"This was prompt {first}{more}; .completed holds {held}.")
        return error


def _halves(batch: list[_E]) -> list[list[_E]]:
    if len(batch) == 1 and isinstance(shared := batch[0], Request):
        middle = len(shared.owners) // 2
        return [[shared.of_some_owners(half)] for half in (slice(middle), slice(middle, None))]
    middle = (len(batch) + 1) // 2
    return [batch[:middle], batch[middle:]]
