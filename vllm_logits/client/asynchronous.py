"""The client. `Client` runs this one on a thread."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import torch
from tqdm.auto import tqdm

from vllm_logits.checks import check_count, is_integer, refuse
from vllm_logits.client.errors import NO_PLUGIN, ServerError
from vllm_logits.client.replies import Reply
from vllm_logits.client.transport import Transport
from vllm_logits.logits import Logits
from vllm_logits.outputs import ATTRIBUTES
from vllm_logits.request.options import PARTS, LogitsParams, parse_params, view_options

Prompt = str | Sequence[int] | np.ndarray | torch.Tensor
Prompts = Prompt | Iterable[Prompt]
Ask = LogitsParams | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]

_LONG_LIST = 32
_T = TypeVar("_T")


class AsyncClient:
    """Gets `Logits` from `vllm serve`.

    Args:
        base_url: Such as "http://localhost:8000", with or without "/v1".
        api_key: The server's `--api-key`.
        model: A served name or a LoRA adapter; by default, the server's own model.
        timeout: Seconds that the server may stay silent; `None` waits for ever.
        max_retries: Further tries after a 429, a 503 or a broken connection.
        max_concurrency: The most requests in flight at once.
        progress: Whether a long list of prompts shows a progress bar.
    """

    def __init__(
        self,
        base_url: str,
        api_key: str | None = None,
        *,
        model: str | None = None,
        timeout: float | None = 600,
        max_retries: int = 6,
        max_concurrency: int = 32,
        progress: bool = True,
    ) -> None:
        if not is_integer(max_retries) or max_retries < 0:
            refuse("max_retries", "an integer of 0 or more", max_retries)
        self._concurrency = check_count("max_concurrency", max_concurrency)
        self._model, self._progress = model, progress
        self._transport = Transport(base_url, api_key, timeout, max_retries, self._concurrency)

    async def score(self, prompts: Prompts, **view: Any) -> list[Logits]:
        """Each prompt's rows, in order. `view` takes the options of `View`."""
        # One token costs the server no more than none, and any server accepts it.
        body = self._body({"prompt": view}, max_tokens=1, temperature=0, return_token_ids=False)

        async def one(prompt: Any) -> Logits:
            reply = await self._post("completions", body | {"prompt": prompt})
            assert reply.prompt_logits is not None  # `_post` has checked
            return reply.prompt_logits

        return await self._map(one, prompts)

    async def generate(self, prompts: Prompts, logits: Ask, **options: Any) -> list[Reply]:
        """Each prompt's reply, in order. `options` are the other fields of `/v1/completions`."""
        body = self._body(logits, **options, stream=False)
        return await self._map(lambda p: self._post("completions", body | {"prompt": p}), prompts)

    async def chat(self, messages: Messages, logits: Ask, **options: Any) -> Reply:
        """One conversation's reply. `options` are the other fields of `/v1/chat/completions`."""
        body = self._body(logits, **options, messages=messages, stream=False)
        return await self._post("chat/completions", body)

    def stream(self, prompt: Prompt, logits: Ask, **options: Any) -> AsyncGenerator[Reply, None]:
        """Like `generate` for one prompt, but yields each chunk. Closing it ends the request."""
        body = self._body(logits, **options, prompt=_plain(prompt), stream=True)
        return self._replies("completions", body)

    def stream_chat(
        self, messages: Messages, logits: Ask, **options: Any
    ) -> AsyncGenerator[Reply, None]:
        """Like `chat`, but yields each chunk."""
        body = self._body(logits, **options, messages=messages, stream=True)
        return self._replies("chat/completions", body)

    async def close(self) -> None:
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _body(self, logits: Ask, **options: Any) -> dict[str, Any]:
        params = parse_params(logits)
        ask: dict[str, Any] = {
            part: view_options(view) for part in PARTS if (view := getattr(params, part))
        }
        needs_json = options.get("stream") or options.get("prompt_logprobs") is not None
        ask["encoding"] = params.encoding or ("base64" if needs_json else "binary")
        if params.in_prompt_logprobs:
            ask["in_prompt_logprobs"] = True
        # With the flag, vLLM leaves out an echoed prompt's text.
        defaults = {"model": self._model, "return_token_ids": not options.get("echo")}
        return defaults | options | {"logits": ask}

    async def _post(self, path: str, body: dict[str, Any]) -> Reply:
        [reply] = [reply async for reply in self._replies(path, body)]
        return reply

    async def _replies(self, path: str, body: dict[str, Any]) -> AsyncGenerator[Reply, None]:
        awaited = {part for part in PARTS if part in body["logits"]}
        async with contextlib.aclosing(self._transport.replies(path, body)) as responses:
            async for response in responses:
                if not isinstance(response.get("choices"), list):
                    raise ServerError("The reply has no choices. Check that base_url is a vLLM.")
                reply = Reply.read(response)
                awaited -= reply.parts()
                # Every part has begun by the first choice's first token: no need to read on.
                if awaited and any(c.index == 0 and c.token_ids for c in reply.outputs):
                    break
                yield reply
        if awaited:
            raise ServerError(NO_PLUGIN.format(field=ATTRIBUTES[min(awaited)]))

    async def _map(self, call: Callable[[Any], Awaitable[_T]], prompts: Prompts) -> list[_T]:
        items = _as_list(prompts)
        pending = enumerate(items)
        results: dict[int, _T] = {}

        async def work() -> None:
            for index, prompt in pending:
                try:
                    results[index] = await call(prompt)
                except ServerError as error:
                    error.add_note(f"This was prompt {index}; .completed holds what had arrived.")
                    error.completed = results
                    raise
                bar.update()

        hidden = not self._progress or len(items) < _LONG_LIST
        with tqdm(total=len(items), unit="prompt", disable=hidden) as bar:
            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(min(self._concurrency, len(items))):
                        workers.create_task(work())
            except ExceptionGroup as group:
                raise group.exceptions[0] from group.exceptions[0].__cause__
        return [results[index] for index in range(len(items))]


def _as_list(prompts: Any) -> list[Any]:
    """A text, or one list of ids, is a single prompt."""
    if isinstance(prompts, np.ndarray | torch.Tensor):
        prompts = prompts.tolist()
    items = [prompts] if isinstance(prompts, str) else list(prompts)
    return [_plain(item) for item in ([items] if items and is_integer(items[0]) else items)]


def _plain(prompt: Any) -> str | list[int]:
    value = prompt.tolist() if isinstance(prompt, np.ndarray | torch.Tensor) else prompt
    if isinstance(value, str):
        return value
    if not isinstance(value, list | tuple | range) or not value or not is_integer(value[0]):
        refuse("A prompt", "a text, or a list of one or more token ids", prompt)
    return list(value)
