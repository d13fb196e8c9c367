"""The blocking client."""

import asyncio
import functools
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Sequence
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, overload

from vllm_logits.client.asynchronous import AsyncClient, Params
from vllm_logits.client.replies import Reply
from vllm_logits.client.transport import Transport
from vllm_logits.scoring.arguments import Messages, TextOrIds

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _blocking(
    method: Callable[Concatenate[AsyncClient, _P], Coroutine[Any, Any, _T]],
) -> Callable[Concatenate["Client", _P], _T]:
    """Makes a method of `Client` from that of `AsyncClient`, with its signature and docstring."""

    @functools.wraps(method)
    def call(self: "Client", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return wait(method(self._client(), *args, **kwargs))

    return call


class Client:
    """`AsyncClient` without `await`: the same arguments, and the same methods.

    It may be shared between threads, used in a notebook, inherited by a forked process, and
    pickled. A pickle holds the client's arguments, the API key among them.
    """

    def __init__(self, base_url: str, api_key: str | None = None, **options: Any) -> None:
        self._address, self._options = (base_url, api_key), options
        self._by_process: dict[int, AsyncClient] = {}
        self._client()  # This checks the arguments.
        weakref.finalize(self, _close_later, self._by_process).atexit = False

    score = _blocking(AsyncClient.score)
    generate = _blocking(AsyncClient.generate)
    head = _blocking(AsyncClient.head)

    @overload
    def chat(self, messages: Messages, logits: Params, **options: Any) -> Reply: ...

    @overload
    def chat(self, messages: Sequence[Messages], logits: Params, **options: Any) -> list[Reply]: ...

    def chat(self, messages: Any, logits: Params, **options: Any) -> Reply | list[Reply]:
        """See `AsyncClient.chat`."""
        return wait(self._client().chat(messages, logits, **options))

    def stream(self, prompt: TextOrIds, logits: Params, **options: Any) -> Generator[Reply]:
        return self._iterate(self._client().stream(prompt, logits, **options))

    def stream_chat(self, messages: Messages, logits: Params, **options: Any) -> Generator[Reply]:
        return self._iterate(self._client().stream_chat(messages, logits, **options))

    def close(self) -> None:
        if (client := self._by_process.pop(os.getpid(), None)) is not None:
            wait(client.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Client, **self._options), self._address

    def with_options(self, **options: Any) -> "Client":
        """Returns a new client of the same server, with these arguments changed."""
        return Client(*self._address, **self._options | options)

    @property
    def transport(self) -> Transport:
        """The connection, for the other modules of this package. It is not part of the API."""
        return self._client().transport

    def _client(self) -> AsyncClient:
        """Returns this process's client. A forked process must not use its parent's connections."""
        if (client := self._by_process.get(os.getpid())) is None:
            client = AsyncClient(*self._address, **self._options)
            client = self._by_process.setdefault(os.getpid(), client)
        return client

    def _iterate(self, chunks: AsyncGenerator[Reply]) -> Generator[Reply]:
        """This generator holds `self`, which keeps the client open while the stream is read."""

        # A loop closes an abandoned async generator only if that was started on the loop's thread.
        async def step() -> Reply | None:
            return await anext(chunks, None)

        while (chunk := wait(step())) is not None:
            yield chunk


_loops: dict[int, asyncio.AbstractEventLoop] = {}


def submit(work: Coroutine[Any, Any, _T]) -> Future[_T]:
    """Starts `work` on the event loop that all this process's clients share, on its own thread."""
    if os.getpid() not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(os.getpid(), loop) is loop:
            threading.Thread(target=loop.run_forever, name="vllm-logits", daemon=True).start()
    return asyncio.run_coroutine_threadsafe(work, _loops[os.getpid()])


def wait_on(future: Future[_T]) -> _T:
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C, this ends the requests in flight.


def wait(work: Coroutine[Any, Any, _T]) -> _T:
    return wait_on(submit(work))


def _close_later(by_process: dict[int, AsyncClient]) -> None:
    if (client := by_process.pop(os.getpid(), None)) is not None:
        submit(client.close())
