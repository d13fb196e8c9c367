"""The blocking client."""

import asyncio
import functools
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Coroutine, Generator, Mapping, Sequence
from typing import Any, Self, TypeVar, overload

from vllm_logits.client import scorer, served
from vllm_logits.client.asynchronous import Ask, AsyncClient
from vllm_logits.client.replies import Reply
from vllm_logits.head import Head
from vllm_logits.logits import Logits
from vllm_logits.scoring.inputs import Messages, Prompts, TextOrIds, Texts, Views
from vllm_logits.tokens import Input, Tokens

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
        """Each prompt's rows, in order. The same as `vllm_logits.score` gives on an engine.

        Args:
            prompts: One prompt or several. Each is a text, token ids or a list of messages.
            completions: A text, token ids or a list of messages for each prompt. There is then one
                row for each of its tokens, and `rows.target_logprobs.sum()` is its log-likelihood.
                After messages, a text is the assistant's reply, with no end of turn.
            views: A mapping of options for each prompt, laid over `view`.
            window: Scores a text of any length, in windows of this many tokens.
            stride: The step between windows; by default, half of `window`.
            tools: The tools that the chat template shows the model, as JSON schemas.
            template_kwargs: Variables for the chat template, such as `{"enable_thinking": False}`.
            assistant_only: Keeps only the rows that predict the assistant's turns.
            allow_dropped: Accepts a chat of which the template leaves a part out.
            lora: Is for a local engine. On a server, an adapter is the client's `model`.
            **view: The options of `View`, such as `top_k=5`.

        Raises:
            ValueError: An argument is malformed, and nothing was sent.
            ServerError: A note names the refused prompt, and `completed` holds the others.
        """
        options: dict[str, Any] = {"views": views, "window": window, "stride": stride}
        options |= {"tools": tools, "template_kwargs": template_kwargs, "lora": lora}
        options |= {"assistant_only": assistant_only, "allow_dropped": allow_dropped}
        return _wait(self._client().score(prompts, completions, **options, **view))

    def generate(self, prompts: Texts, logits: Ask, **options: Any) -> list[Reply]:
        """Each prompt's reply, in order. `options` are the other fields of `/v1/completions`."""
        return _wait(self._client().generate(prompts, logits, **options))

    @overload
    def chat(self, messages: Messages, logits: Ask, **options: Any) -> Reply: ...

    @overload
    def chat(self, messages: Sequence[Messages], logits: Ask, **options: Any) -> list[Reply]: ...

    def chat(self, messages: Any, logits: Ask, **options: Any) -> Reply | list[Reply]:
        """A conversation's reply, or a list of replies for a list of conversations.

        `options` are the other fields of `/v1/chat/completions`.
        """
        replies: Reply | list[Reply] = _wait(self._client().chat(messages, logits, **options))
        return replies

    def stream(
        self, prompt: TextOrIds, logits: Ask, **options: Any
    ) -> Generator[Reply, None, None]:
        return self._iterate(self._client().stream(prompt, logits, **options))

    def stream_chat(
        self, messages: Messages, logits: Ask, **options: Any
    ) -> Generator[Reply, None, None]:
        return self._iterate(self._client().stream_chat(messages, logits, **options))

    def head(self) -> Head:
        """The served model's head, which turns hidden states into logits.

        The server needs the setting `serve_head`. The same object comes back until its weights
        change.
        """
        return _wait(self._client().head())

    def close(self) -> None:
        if (client := self._by_process.pop(os.getpid(), None)) is not None:
            _wait(client.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _get(self, path: str) -> Any:
        return _wait(self._client()._transport.get(path))

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        """To any route that takes and gives JSON, with the usual retries."""
        return _wait(self._client()._transport.post(path, body))

    def _tokenize(self, inputs: list[Input]) -> list[Tokens]:
        client = self._client()
        return _wait(scorer.tokenize(client._transport, client._model, inputs))

    @property
    def _is_dynamo(self) -> bool:
        return self._connect.keywords.get("frontend") == "dynamo"

    def _describe(self, vocabulary: bool = False, weights: bool = False) -> dict[str, Any]:
        """Asks `/v1/logits/model`. `vocabulary` and `weights` add those facts to its answer."""
        client = self._client()
        body: dict[str, Any] = {"vocabulary": True} if vocabulary else {}
        body |= {"weights": True, "model": client._model} if weights else {}
        return _wait(served.ask(client._transport, "model", body))

    def _with(self, **options: Any) -> "Client":
        """A new client of the same server."""
        return Client(*self._connect.args, **self._connect.keywords | options)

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
