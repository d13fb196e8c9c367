"""Runs the calls of `AsyncClient` that have many prompts, and reports the prompts that failed.

A call goes on after a refusal, so that the caller gets the results of all the other prompts.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

from tqdm.auto import tqdm

from vllm_logits.checks import OptionError
from vllm_logits.client import batches, routes
from vllm_logits.client.errors import BadRequest, ServerError
from vllm_logits.client.retries import Splitter
from vllm_logits.client.transport import Transport
from vllm_logits.logits import Logits
from vllm_logits.scoring.arguments import MIN_PROMPTS_FOR_BAR, Prompt, Windows
from vllm_logits.scoring.plan import Plan, Prefill
from vllm_logits.tokens import Input, TokenError, Tokens

# A long call ends after this many refusals and no success, as their cause is then common to all.
_MOST_REFUSALS, _LONG_CALL = 32, 256
# No BOS token begins with one of these characters. So a text that does cannot end up with two BOS
# tokens when /v1/completions adds one.
_ORDINARY_START = re.compile(r"""[\w\s"'(#*{-]|$""")

# An entry of a batch is the index of a prompt, or a `Prefill`, which holds its prompts' indexes.
_E = TypeVar("_E", bound=int | Prefill)
_R = TypeVar("_R")
_T = TypeVar("_T")


class ListCall(Generic[_R], AbstractContextManager["ListCall[_R]"]):
    """Bounds the concurrency of a call with `count` prompts, and shows its progress.

    Attributes:
        completed: The result of each prompt that has been completed so far, by index.
        refused: The error of each prompt that has been refused so far, by index.
    """

    def __init__(self, count: int, concurrency: int, progress: bool) -> None:
        self._count, self._concurrency = count, concurrency
        self.completed: dict[int, _R] = {}
        self.refused: dict[int, ServerError] = {}
        hidden = not progress or count < MIN_PROMPTS_FOR_BAR
        self._bar = tqdm(total=count, unit="prompt", disable=hidden)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._bar.close()
        if isinstance(error, ServerError):
            error.completed = dict(sorted(self.completed.items()))

    async def run(
        self,
        packed: Iterable[list[_E]],
        send: Callable[[list[_E]], Awaitable[list[_T]]],
        keep: Callable[[_E, _T], None],
    ) -> None:
        """Calls `send` with each batch, and `keep` with each of its entries and their results."""
        slots = asyncio.Semaphore(self._concurrency)
        has_succeeded, refused_before = False, len(self.refused)

        async def send_and_keep(whole: list[_E]) -> None:
            nonlocal has_succeeded
            # Once a window of a text is refused, its other windows count as refused without a try.
            batch = [entry for entry in whole if _indexes(entry)[0] not in self.refused]
            splitter.refusals += len(whole) - len(batch)
            if not batch:
                return
            try:
                results = await send(batch)
            except ServerError as error:
                first, *others = (index for entry in batch for index in _indexes(entry))
                more = f" and {len(others):,} more" if others else ""
                error.add_note(f"This was prompt {first}{more}; .completed holds what had arrived.")
                raise
            for entry, result in zip(batch, results, strict=True):
                keep(entry, result)
            has_succeeded = True
            self._bar.update(len(self.completed) - self._bar.n)

        async def refuse(entry: Any, error: ServerError) -> None:
            if len(indexes := _indexes(entry)) > 1:  # The server may allow fewer one-token choices.
                return await splitter.run(*([half] for half in entry.halves()))
            self.refused.setdefault(indexes[0], error)
            self._bar.set_postfix(refused=len(self.refused), refresh=False)
            refusals = len(self.refused) - refused_before
            if refusals >= _MOST_REFUSALS and not has_succeeded and self._count > _LONG_CALL:
                cause = f"nothing: the call ended after {_MOST_REFUSALS} refusals and no success"
                raise self._first_refusal(cause) from None

        async def send_and_release(batch: list[_E], taken: int) -> None:
            await splitter.run(batch)
            for _ in range(taken):
                slots.release()

        splitter: Splitter[_E] = Splitter(send_and_keep, refuse)
        try:
            async with asyncio.TaskGroup() as requests:
                for batch in packed:
                    for _ in range(taken := batches.slots_for(batch, self._concurrency)):
                        await slots.acquire()
                    requests.create_task(send_and_release(batch, taken))
        except ExceptionGroup as group:
            raise group.exceptions[0] from group.exceptions[0].__cause__

    def results(self) -> list[_R]:
        if self.refused:
            raise self._first_refusal("all the others")
        return [self.completed[index] for index in range(self._count)]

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


async def score(
    transport: Transport, prompts: list[Prompt], windows: Windows | None, progress: bool
) -> list[Logits]:
    """Drives the same `Plan` as `scoring/scorer.py`, but does not block its event loop."""

    def is_plain(given: Input) -> bool:
        """Whether /v1/completions gives this prompt the right tokens, with no call to tokenize."""
        if given.completion is not None or windows is not None or given.is_chat():
            return False
        if isinstance(given.prompt, str):
            return not transport.is_dynamo and bool(_ORDINARY_START.match(given.prompt))
        return True

    texts = {i: x for i, (x, _) in enumerate(prompts) if x.needs_tokenizer() and not is_plain(x)}
    tokenized: dict[int, Tokens] = {}
    with ListCall[Logits](len(prompts), transport.max_concurrency, progress) as call:
        await call.run(
            batches.pack_to_tokenize(texts),
            lambda indexes: routes.tokenize(transport, [texts[index] for index in indexes]),
            tokenized.__setitem__,
        )
        plan = Plan()
        call.completed = plan.completed
        for index, (given, view) in enumerate(prompts):
            try:
                if is_plain(given):
                    plan.add_plain(index, given.prompt, view)
                elif not given.needs_tokenizer():
                    plan.add(index, Tokens.of(given.prompt, given.completion), view, windows)
                elif index not in call.refused:
                    plan.add(index, tokenized.pop(index), view, windows)
            except (OptionError, TokenError) as error:
                call.refused[index] = BadRequest(str(error))

        packed = batches.pack(
            plan.prefills(refused=call.refused),
            lambda request: batches.size_of_prompt(request.prompt, request.view),
            transport.max_prompts,
        )
        await call.run(packed, lambda batch: routes.prefill(transport, batch), plan.receive)
        return call.results()


def _indexes(entry: int | Prefill) -> list[int]:
    return [entry] if isinstance(entry, int) else entry.indexes
