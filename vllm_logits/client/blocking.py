"""The blocking client."""

import asyncio
import functools
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Coroutine, Generator
from typing import Any, Self, TypeVar

from vllm_logits.client.asynchronous import Ask, AsyncClient, Messages, Prompt, Prompts
from vllm_logits.client.replies import Reply
from vllm_logits.logits import Logits

_T = TypeVar("_T")


class Client:
    """`AsyncClient` without `await`: the same arguments, and the same methods.

    It may be shared between threads, used in a notebook, and inherited by a forked process.
    """

    def __init__(self, base_url: str, api_key: str | None = None, **options: Any) -> None:
        self._connect = functools.partial(AsyncClient, base_url, api_key, **options)
        self._by_process: dict[int, AsyncClient] = {}
        self._client()  # which checks the arguments
        weakref.finalize(self, _close_later, self._by_process).atexit = False

    def score(self, prompts: Prompts, **view: Any) -> list[Logits]:
        return _wait(self._client().score(prompts, **view))

    def generate(self, prompts: Prompts, logits: Ask, **options: Any) -> list[Reply]:
        return _wait(self._client().generate(prompts, logits, **options))

    def chat(self, messages: Messages, logits: Ask, **options: Any) -> Reply:
        return _wait(self._client().chat(messages, logits, **options))

    def stream(self, prompt: Prompt, logits: Ask, **options: Any) -> Generator[Reply, None, None]:
        return self._iterate(self._client().stream(prompt, logits, **options))

    def stream_chat(
        self, messages: Messages, logits: Ask, **options: Any
    ) -> Generator[Reply, None, None]:
        return self._iterate(self._client().stream_chat(messages, logits, **options))

    def close(self) -> None:
        if (client := self._by_process.pop(os.getpid(), None)) is not None:
            _wait(client.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _client(self) -> AsyncClient:
        """A forked process must not use its parent's connections."""
        if (client := self._by_process.get(os.getpid())) is None:
            client = self._by_process.setdefault(os.getpid(), self._connect())
        return client

    def _iterate(self, chunks: AsyncGenerator[Reply, None]) -> Generator[Reply, None, None]:
        """A method, so that the client lives as long. Once dropped, the loop closes `chunks`."""

        async def step() -> Reply | None:
            return await anext(chunks, None)  # on the loop's thread, which thereby adopts it

        while (chunk := _wait(step())) is not None:
            yield chunk


_loops: dict[int, asyncio.AbstractEventLoop] = {}


def _loop() -> asyncio.AbstractEventLoop:
    """One event loop for all the clients of this process, on a thread of its own."""
    if os.getpid() not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(os.getpid(), loop) is loop:
            threading.Thread(target=loop.run_forever, name="vllm-logits", daemon=True).start()
    return _loops[os.getpid()]


def _wait(work: Coroutine[Any, Any, _T]) -> _T:
    future = asyncio.run_coroutine_threadsafe(work, _loop())
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C, this ends the requests in flight


def _close_later(by_process: dict[int, AsyncClient]) -> None:
    if (client := by_process.pop(os.getpid(), None)) is not None:
        asyncio.run_coroutine_threadsafe(client.close(), _loop())
