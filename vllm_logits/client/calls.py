"""Runs the requests of one call that has many prompts, and reports the prompts that failed."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Generic, Self, TypeVar

from tqdm.auto import tqdm

from vllm_logits.client.batches import slots_for
from vllm_logits.client.errors import ServerError
from vllm_logits.client.retries import Sendable, Splitter
from vllm_logits.scoring.arguments import MIN_PROMPTS_FOR_BAR

# A long call ends after this many refusals and no success, as their cause is then common to all.
_MOST_REFUSALS, _LONG_CALL = 32, 256

_E = TypeVar("_E", bound=Sendable)
_R = TypeVar("_R")


class ListCall(Generic[_R]):
    """Bounds a call's concurrency, shows its progress, and puts its results in order.

    Args:
        completed: The dict into which the senders put each prompt's result, by index.
        count: The number of prompts.

    Attributes:
        refused: The error of each prompt that has been refused so far, by index.
    """

    def __init__(
        self, completed: dict[int, _R], count: int, concurrency: int, progress: bool
    ) -> None:
        self._completed, self._count, self._concurrency = completed, count, concurrency
        self.refused: dict[int, ServerError] = {}
        hidden = not progress or count < MIN_PROMPTS_FOR_BAR
        self._bar = tqdm(total=count, unit="prompt", disable=hidden)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._bar.close()
        if isinstance(error, ServerError):
            error.completed = dict(sorted(self._completed.items()))

    async def run(
        self, batches: Iterable[list[_E]], send: Callable[[list[_E]], Awaitable[None]]
    ) -> None:
        slots = asyncio.Semaphore(self._concurrency)
        has_succeeded, refused_before = False, len(self.refused)

        async def send_and_count(batch: list[_E]) -> None:
            nonlocal has_succeeded
            try:
                await send(batch)
            except ServerError as error:
                first, *others = (index for entry in batch for index in entry.indexes)
                more = f" and {len(others):,} more" if others else ""
                error.add_note(f"This was prompt {first}{more}; .completed holds what had arrived.")
                raise
            has_succeeded = True
            self._bar.update(len(self._completed) - self._bar.n)

        def after_refusal() -> None:
            self._bar.set_postfix(refused=len(self.refused), refresh=False)
            refusals = len(self.refused) - refused_before
            if refusals >= _MOST_REFUSALS and not has_succeeded and self._count > _LONG_CALL:
                cause = f"nothing: the call ended after {_MOST_REFUSALS} refusals and no success"
                raise self._first_refusal(cause) from None

        async def send_and_release(batch: list[_E], taken: int) -> None:
            await splitter.send(batch)
            for _ in range(taken):
                slots.release()

        splitter = Splitter(send_and_count, self.refused, after_refusal)
        try:
            async with asyncio.TaskGroup() as requests:
                for batch in batches:
                    for _ in range(taken := slots_for(batch, self._concurrency)):
                        await slots.acquire()
                    requests.create_task(send_and_release(batch, taken))
        except ExceptionGroup as group:
            raise group.exceptions[0] from group.exceptions[0].__cause__

    def results(self) -> list[_R]:
        if self.refused:
            raise self._first_refusal("all the others")
        return [self._completed[index] for index in range(self._count)]

    def _first_refusal(self, completed: str) -> ServerError:
        """Returns the first refused prompt's error, with a note that lists the other ones."""
        first, *others = sorted(self.refused)
        more = ""
        if others:
            listed = ", ".join(map(str, others[:10])) + ", ..." * (len(others) > 10)
            more = f", and {len(others):,} more failed ({listed})"
        error = self.refused[first]
        error.__notes__ = [f"This was prompt {first}{more}; .completed holds {completed}."]
        return error
