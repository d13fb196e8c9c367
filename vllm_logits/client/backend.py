"""The `Backend` for a server. The server may restart, but must come back with the same model."""

import asyncio
import collections
import contextlib
import functools
import itertools
import signal
import threading
import types
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from vllm_logits.checks import VALUE_DTYPES
from vllm_logits.client import batches, errors, retries, routes
from vllm_logits.client.blocking import Client, submit, wait_on
from vllm_logits.client.errors import ServerError
from vllm_logits.client.retries import Say, logger
from vllm_logits.head import Head
from vllm_logits.logits import Logits
from vllm_logits.protocol.errors import Code
from vllm_logits.request.columns import HeadShape
from vllm_logits.request.options import LogitsParams, View
from vllm_logits.scoring import identity
from vllm_logits.scoring.backend import Answer, Backend, Generation, Refusal
from vllm_logits.scoring.plan import Prefill
from vllm_logits.tokens import Input, TokenError, Tokens

_BYTES_IN_FLIGHT = 128 << 20  # This bounds the rows that are awaited. A larger result goes alone.
_R = TypeVar("_R")
_T = TypeVar("_T")


class ServerBackend(Backend):
    """Waits out the server's outages, and checks its model again after each restart.

    Args:
        client: Says where the server is, and how to call it. It is copied, and not used itself.
        max_model_len: The model's limit, if it is known. Otherwise the server is asked.
        say: Tells the user that a wait has begun.

    Attributes:
        observed: What the server showed of its model at the start.
    """

    def __init__(
        self, client: Client, max_model_len: int | None = None, say: Say = logger.warning
    ) -> None:
        self.client = client.with_options()
        self._waiter = retries.Waiter(say, self.client.transport.is_dynamo)
        self._checking, self._is_interrupted = asyncio.Lock(), False
        self._running: set[Future[Any]] = set()
        self._first_chat: tuple[Input, Tokens] | None = None

        self.max_model_len = max_model_len or self.describe()["max_model_len"]
        # An instance is a name that the server chooses anew each time that it starts.
        self._checked_instances = {self._call(self._describe_if_possible).get("instance")}
        self.observed = self.observe()
        self.vocab_size = self.observed["vocab_size"]
        dtype = VALUE_DTYPES[self.observed["dtype"] or "float32"]
        # A server that withholds hidden states may still give residuals, of unknown width.
        [large_width] = batches.LARGE_HEAD.hidden.shape
        sizes = self.observed.get("hidden_size", large_width), self.vocab_size
        self._head_shape = HeadShape.of(*sizes, dtype, dtype)

    def describe(self, **fields: Any) -> dict[str, Any]:
        """Returns the server's answer to `routes.describe`."""
        return self._call(lambda: routes.describe(self.client.transport, **fields))

    def tokenize(self, inputs: Sequence[Input]) -> list[Tokens]:
        if not any(given.needs_tokenizer() for given in inputs):
            return [Tokens.of(given.prompt, given.completion) for given in inputs]
        tokens: list[Tokens] = []
        for indexes in batches.pack_to_tokenize(dict(enumerate(inputs))):
            own = [inputs[index] for index in indexes]
            try:
                tokens += self._call(functools.partial(routes.tokenize, self.client.transport, own))
            except ServerError as error:
                if not retries.is_bad_input(error):
                    raise
                raise TokenError(str(error)) from None
        if self._first_chat is None and inputs[0].is_chat():
            self._first_chat = inputs[0], tokens[0]
        return tokens

    def prefill(self, requests: Iterable[Prefill]) -> Generator[Logits | Refusal]:
        def size_of(request: Prefill) -> batches.Size:
            return batches.size_of_prompt(request.prompt, request.view, self._head_shape)

        packed = batches.pack(requests, size_of, self.client.transport.max_prompts)
        return self._in_order(packed, size_of, self._prefill)

    def generate(self, requests: Iterable[Generation]) -> Generator[Answer | Refusal]:
        def size_of(request: Generation) -> batches.Size:
            ids, sampling = request.token_ids, request.sampling
            return batches.size_of_generation(ids, _params(request), sampling, self._head_shape)

        # Only prompts that have the same options can share an HTTP request.
        groups = itertools.groupby(requests, lambda request: (request.sampling, request.view))
        most = self.client.transport.max_prompts
        packed = (batch for _, group in groups for batch in batches.pack(group, size_of, most))
        return self._in_order(packed, size_of, self._generate)

    def head(self) -> Head:
        # Nothing keeps this holder, so no second copy of the head stays cached in memory.
        download = functools.partial(routes.head, self.client.transport, types.SimpleNamespace())
        return self._call(lambda: self._on_same_model(download))

    def observe(self) -> identity.Observed:
        return self._call(self._observe)

    def check_unchanged(self) -> None:
        """A server's weights can also change with no restart, and its chat template with one."""
        identity.check_same(self.observed, self.observe())
        if self._first_chat is not None:
            chat, earlier = self._first_chat
            if self.tokenize([chat])[0].ids.tolist() != earlier.ids.tolist():
                raise identity.ModelChanged(
                    "The server now gives a chat other tokens than at the start of this run. Start "
                    "it with the same chat template as before, and resume the job."
                )

    def check_after_restart(self) -> None:
        """Like `check_unchanged`, but it checks the model only if the server has restarted."""
        self._call(self._check_after_restart)

    def check_tokenizer(self, tokenizer: Any, whose: str, advice: str) -> None:
        """Checks that each id stands for the same token here and on the server."""
        if self.client.transport.is_dynamo:
            raise ValueError(
                f"Dynamo does not give its tokenizer, so that cannot be compared with {whose}. Run "
                "the model with vllm serve."
            )
        if (vocabulary := self.describe(vocabulary=True)["vocabulary"]) is None:
            raise ValueError(
                f"The server has no tokenizer to compare with {whose}. Start it without "
                "--skip-tokenizer-init."
            )
        theirs = {number: token for token, number in vocabulary.items()}
        ours = {number: token for token, number in tokenizer.get_vocab().items()}
        if tokenizer.pad_token_id not in theirs:  # Trainers add such a token, but never send it.
            ours.pop(tokenizer.pad_token_id, None)
        if different := {number for number, _ in ours.items() ^ theirs.items()}:
            first = min(different)
            here, there = (ascii(x[first]) if first in x else "unused" for x in (ours, theirs))
            raise ValueError(
                f"The server's tokenizer differs from {whose} in {len(different):,} of its ids: "
                f"{first} is {there} there, and {here} here. {advice}"
            )

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Python interrupts only the main thread, which would then wait for the other threads."""

        def interrupt(*_: object) -> None:
            self._is_interrupted = True
            for future in list(self._running):
                future.cancel()
            raise KeyboardInterrupt

        with contextlib.ExitStack() as stack:
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, interrupt)
                stack.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
            yield

    def _start(self, work: Callable[[], Awaitable[_T]]) -> Future[_T]:
        """Starts `work` on the client's event loop, where it is repeated during an outage."""
        self._running.add(future := submit(self._waiter.wait_for(work)))
        future.add_done_callback(self._running.discard)
        if self._is_interrupted:
            future.cancel()
        return future

    def _call(self, work: Callable[[], Awaitable[_T]]) -> _T:
        return wait_on(self._start(work))

    def _in_order(
        self,
        packed: Iterable[list[_R]],
        size_of: Callable[[_R], batches.Size],
        send: Callable[[list[_R]], Awaitable[list[_T]]],
    ) -> Generator[_T | Refusal]:
        """Keeps several batches in flight, within the client's slots and `_BYTES_IN_FLIGHT`."""
        pending = collections.deque[tuple[Future[list[_T | Refusal]], int, int]]()
        slots, held_slots, held_bytes = self.client.transport.max_concurrency, 0, 0
        try:
            for batch in packed:
                held_slots += (own_slots := batches.slots_for(batch, slots))
                held_bytes += (own_bytes := sum(size_of(request).bytes for request in batch))
                while pending and (held_slots > slots or held_bytes > _BYTES_IN_FLIGHT):
                    future, freed_slots, freed_bytes = pending.popleft()
                    held_slots, held_bytes = held_slots - freed_slots, held_bytes - freed_bytes
                    yield from wait_on(future)
                work = functools.partial(_send_in_halves, send, batch)
                future = self._start(functools.partial(self._on_same_model, work))
                pending.append((future, own_slots, own_bytes))
            while pending:
                yield from wait_on(pending.popleft()[0])
        finally:
            for future, _, _ in pending:
                future.cancel()

    async def _prefill(self, batch: list[Prefill]) -> list[Logits]:
        return await routes.prefill(self.client.transport, batch)

    async def _generate(self, batch: list[Generation]) -> list[Answer]:
        transport, first = self.client.transport, batch[0]
        body = routes.generation_body(transport, _params(first), first.sampling)
        replies = await routes.complete(transport, body, [request.token_ids for request in batch])
        for reply in replies:
            errors.check_not_aborted(reply.response["choices"][0])
        return [reply.outputs[0] for reply in replies]

    async def _on_same_model(self, work: Callable[[], Awaitable[_T]]) -> _T:
        """Returns the result of `work`, once it is known that the right model gave it."""
        try:
            result = await work()
        except ServerError as error:
            if retries.is_final(error):
                await self._check_after_restart()  # Another model may be the error's real cause.
            raise
        await self._check_after_restart()
        return result

    async def _check_after_restart(self) -> None:
        instance = (await self._describe_if_possible()).get("instance")
        async with self._checking:
            if instance not in self._checked_instances:
                identity.check_same(self.observed, await self._observe())
                self._checked_instances.add(instance)

    async def _observe(self) -> identity.Observed:
        probes = identity.probes(self.max_model_len)
        results = [(await _send_in_halves(self._prefill, [probe]))[0] for probe in probes]
        weights = await self._describe_if_possible(weights=True, model=self.client.transport.model)
        return identity.observed(results, weights)

    async def _describe_if_possible(self, **fields: Any) -> dict[str, Any]:
        """Returns no facts behind a proxy that does not pass our route."""
        try:
            return await routes.describe(self.client.transport, **fields)
        except ServerError as error:
            if error.code != Code.NO_ROUTE:
                raise
            return {}


def _params(request: Generation) -> LogitsParams:
    """Asks for the generated rows. A request with no view gets only their statistics."""
    return LogitsParams(output=request.view or View())


async def _send_in_halves(
    send: Callable[[list[_R]], Awaitable[list[_T]]], batch: list[_R]
) -> list[_T | Refusal]:
    """Returns the result or the refusal of each request in the batch."""
    results: dict[int, _T | Refusal] = {}

    async def send_and_keep(indexes: list[int]) -> None:
        results.update(zip(indexes, await send([batch[i] for i in indexes]), strict=True))

    async def refuse(index: int, error: ServerError) -> None:
        if not retries.is_bad_input(error):  # The engine has failed, and may succeed next time.
            raise error
        results[index] = error

    await retries.Splitter(send_and_keep, refuse).run(list(range(len(batch))))
    return [results[index] for index in range(len(batch))]
