"""The blocking client."""

import asyncio
import functools
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Coroutine, Generator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar, overload

from vllm_logits.client.asynchronous import AsyncClient, Params
from vllm_logits.client.replies import Reply
from vllm_logits.client.transport import Transport
from vllm_logits.head import Head
from vllm_logits.logits import Logits
from vllm_logits.scoring.arguments import Messages, Prompts, TextOrIds, Texts, Views

_T = TypeVar("_T")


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

    def score(
        self,
        prompts: Prompts,
        completions: Prompts | None = None,
        *,
        views: Views | None = None,
        window: int | None = None,
        stride: int | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        assistant_only: bool = False,
        allow_dropped: bool = False,
        lora: None = None,
        **view: Any,
    ) -> list[Logits]:
        """Returns the rows of each prompt, in order. `vllm_logits.score` describes the arguments.

        `lora` is only for an engine. On a server, name the adapter as the client's `model`.

        Raises:
            ValueError: An argument is malformed, and nothing was sent.
            ServerError: A note names the refused prompts, and `completed` holds the others' rows.
        """
        options: dict[str, Any] = {"views": views, "window": window, "stride": stride}
        options |= {"tools": tools, "template_kwargs": template_kwargs, "lora": lora}
        options |= {"assistant_only": assistant_only, "allow_dropped": allow_dropped}
        return wait(self._client().score(prompts, completions, **options, **view))

    def generate(self, prompts: Texts, logits: Params, **options: Any) -> list[Reply]:
        """Returns each prompt's reply. `options` are the other fields of `/v1/completions`."""
        return wait(self._client().generate(prompts, logits, **options))

    @overload
    def chat(self, messages: Messages, logits: Params, **options: Any) -> Reply: ...

    @overload
    def chat(self, messages: Sequence[Messages], logits: Params, **options: Any) -> list[Reply]: ...

    def chat(self, messages: Any, logits: Params, **options: Any) -> Reply | list[Reply]:
        """Returns a conversation's reply, or a list of replies for a list of conversations.

        `options` are the other fields of `/v1/chat/completions`.
        """
        replies: Reply | list[Reply] = wait(self._client().chat(messages, logits, **options))
        return replies

    def stream(
        self, prompt: TextOrIds, logits: Params, **options: Any
    ) -> Generator[Reply, None, None]:
        return self._iterate(self._client().stream(prompt, logits, **options))

    def stream_chat(
        self, messages: Messages, logits: Params, **options: Any
    ) -> Generator[Reply, None, None]:
        return self._iterate(self._client().stream_chat(messages, logits, **options))

    def head(self) -> Head:
        """Returns the served model's LM head, which turns hidden states into logits.

        The server needs the setting `serve_head`. The head is cached until its weights change.
        """
        return wait(self._client().head())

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

    def _iterate(self, chunks: AsyncGenerator[Reply, None]) -> Generator[Reply, None, None]:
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
