"""The asynchronous client. `Client` runs it on a thread."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from typing import Any, Self, overload

from vllm_logits.checks import OptionError, check_count, is_integer, refuse
from vllm_logits.client import batches, calls, routes
from vllm_logits.client.address import Address
from vllm_logits.client.dynamo import DynamoTransport
from vllm_logits.client.replies import Reply
from vllm_logits.client.transport import Transport
from vllm_logits.head import Head
from vllm_logits.logits import Logits
from vllm_logits.request.options import ENCODINGS, LogitsParams, parse_params
from vllm_logits.scoring import arguments
from vllm_logits.scoring.arguments import Messages, Prompts, TextOrIds, Texts, Views
from vllm_logits.tokens.inputs import read_text

Params = LogitsParams | Mapping[str, Any]

# With these fields, the reply to several prompts could not be split into a reply for each.
_FOR_ONE_PROMPT = ("echo", "prompt_embeds", "kv_transfer_params", "ec_transfer_params")
_CHAT = "chat/completions"


class AsyncClient:
    """Gets `Logits` from `vllm serve`, or through NVIDIA Dynamo.

    Args:
        base_url: Such as "http://localhost:8000", with or without "/v1". A user and a password
            in it are sent as basic authentication, in place of the key.
        api_key: The server's `--api-key`. White space around it is dropped.
        model: A served name or a LoRA adapter; by default, the server's own model.
        timeout: Seconds that the server may stay silent; `None` waits for ever.
        max_retries: How often to try again after a 429, a 503, a 529 or a broken connection.
        max_concurrency: The number of slots for requests in flight. A request with k prompts
            takes min(k, 4) slots.
        max_prompts_per_request: How many prompts `score` and `generate` may send together.
        progress: Whether a long list of prompts shows a progress bar.
        encoding: The form of replies; by default "binary" wherever that is possible. Give
            "base64" behind a proxy that reads replies as JSON.
        frontend: "vllm" for `vllm serve`, or "dynamo" for NVIDIA Dynamo's front end.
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
        encoding: str | None = None,
        max_prompts_per_request: int = batches.MAX_PROMPTS,
        frontend: str = "vllm",
    ) -> None:
        if frontend not in ("vllm", "dynamo"):
            refuse("frontend", '"vllm" or "dynamo"', frontend)
        if not is_integer(max_retries) or max_retries < 0:
            refuse("max_retries", "an integer of 0 or more", max_retries)
        if encoding not in (None, *ENCODINGS):
            refuse("encoding", f"one of {', '.join(ENCODINGS)}", encoding)
        max_prompts = check_count("max_prompts_per_request", max_prompts_per_request)
        is_dynamo = frontend == "dynamo"
        # Dynamo has no binary replies, and would keep the rows of only one prompt of a list.
        self.transport = (DynamoTransport if is_dynamo else Transport)(
            Address(base_url, api_key),
            model,
            encoding or ("base64" if is_dynamo else "binary"),
            timeout,
            max_retries,
            check_count("max_concurrency", max_concurrency),
            1 if is_dynamo else max_prompts,
        )
        self._progress, self._fetching_head = progress, asyncio.Lock()

    async def score(
        self,
        /,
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
        if lora is not None:
            raise OptionError(
                "lora", "is for a local engine. Name the adapter as the client's model."
            )
        windows = arguments.read_windows(window, stride)
        options = arguments.read_options(tools, template_kwargs, assistant_only, allow_dropped)
        checked = arguments.read_prompts(prompts, completions, views, view, options)
        return await calls.score(self.transport, checked, windows, self._progress)

    async def generate(self, /, prompts: Texts, logits: Params, **options: Any) -> list[Reply]:
        """Returns each prompt's reply. `options` are the other fields of `/v1/completions`."""
        body = self._body(params := parse_params(logits), **options, stream=False)
        checked = []
        for index, prompt in enumerate(arguments.as_list(prompts)):
            with arguments.noting_index(index):
                checked.append(_read_prompt(prompt))

        def size_of(index: int) -> batches.Size:
            return batches.size_of_generation(checked[index], params, options)

        # The size of `prompt_logprobs` is unknown here, and may be that of dense rows.
        can_share = body["return_token_ids"] and options.get("prompt_logprobs") is None
        can_share = can_share and not any(map(body.get, _FOR_ONE_PROMPT))
        most = self.transport.max_prompts if can_share else 1
        return await self._send_all(
            list(batches.pack(range(len(checked)), size_of, most)),
            lambda indexes: routes.complete(self.transport, body, [checked[i] for i in indexes]),
        )

    @overload
    async def chat(self, messages: Messages, logits: Params, **options: Any) -> Reply: ...

    @overload
    async def chat(
        self, messages: Sequence[Messages], logits: Params, **options: Any
    ) -> list[Reply]: ...

    async def chat(self, messages: Any, logits: Params, **options: Any) -> Reply | list[Reply]:
        """Returns a conversation's reply, or a list of replies for a list of conversations.

        `options` are the other fields of `/v1/chat/completions`.
        """
        body = self._body(logits, **options, stream=False)

        async def send(conversation: Messages) -> list[Reply]:
            own = body | {"messages": conversation}
            return [reply async for reply in routes.generate(self.transport, _CHAT, own)]

        is_list = isinstance(messages, list | tuple)
        if is_list and (not messages or isinstance(messages[0], list | tuple)):
            packed = [[index] for index in range(len(messages))]
            return await self._send_all(packed, lambda indexes: send(messages[indexes[0]]))
        [reply] = await send(messages)
        return reply

    def stream(self, prompt: TextOrIds, logits: Params, **options: Any) -> AsyncGenerator[Reply]:
        """Like `generate` for one prompt, but yields each chunk. Closing it ends the request."""
        body = self._body(logits, **options, prompt=_read_prompt(prompt), stream=True)
        return routes.generate(self.transport, "completions", body)

    def stream_chat(
        self, messages: Messages, logits: Params, **options: Any
    ) -> AsyncGenerator[Reply]:
        """Like `chat`, but yields each chunk."""
        body = self._body(logits, **options, messages=messages, stream=True)
        return routes.generate(self.transport, _CHAT, body)

    async def head(self) -> Head:
        """Returns the served model's LM head, which turns hidden states into logits.

        The server needs the setting `serve_head`. The head is cached until its weights change.
        """
        async with self._fetching_head:
            return await routes.head(self.transport, self)

    async def close(self) -> None:
        await self.transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _body(self, logits: Params, **options: Any) -> routes.Body:
        return routes.generation_body(self.transport, parse_params(logits), options)

    async def _send_all(
        self, packed: list[list[int]], send: Callable[[list[int]], Awaitable[list[Reply]]]
    ) -> list[Reply]:
        """Calls `send` with each batch of prompt indexes, and returns all the replies in order."""
        count, concurrency = sum(map(len, packed)), self.transport.max_concurrency
        with calls.ListCall[Reply](count, concurrency, self._progress) as call:
            await call.run(packed, send, call.completed.__setitem__)
            return call.results()


def _read_prompt(prompt: Any) -> str | list[int]:
    return read_text(prompt, "A prompt", "a text, or a list of one or more token ids")
