"""The client. `Client` runs this one on a thread."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, Self, TypeVar, overload

from vllm_logits.checks import OptionError, check_count, is_integer, refuse
from vllm_logits.client import batches, replies, served
from vllm_logits.client.calls import Entry, ListCall
from vllm_logits.client.dynamo import DynamoTransport
from vllm_logits.client.errors import NO_PLUGIN, ServerError, decoding, require_list
from vllm_logits.client.replies import Reply
from vllm_logits.client.scorer import ServerScoring
from vllm_logits.client.transport import Transport
from vllm_logits.head import Head
from vllm_logits.logits import Logits
from vllm_logits.outputs import ATTRIBUTES
from vllm_logits.request.options import (
    ENCODINGS,
    PARTS,
    LogitsParams,
    parse_params,
    view_options,
    views_of,
)
from vllm_logits.scoring import inputs
from vllm_logits.scoring.inputs import Messages, Prompts, TextOrIds, Texts, Views
from vllm_logits.tokens.inputs import read_text

Ask = LogitsParams | Mapping[str, Any]

# With these, a reply to several prompts could not be split into the replies to each.
_FOR_ONE_PROMPT = ("echo", "prompt_embeds", "kv_transfer_params", "ec_transfer_params")
_DEFAULT_MAX_TOKENS = 16  # of /v1/completions
_BYTES_PER_LOGPROB = 40
_T = TypeVar("_T")


class AsyncClient:
    """Gets `Logits` from `vllm serve`, or through NVIDIA Dynamo.

    Args:
        base_url: Such as "http://localhost:8000", with or without "/v1". A user and a password
            in it are sent as basic authentication, in place of the key.
        api_key: The server's `--api-key`. White space around it is dropped.
        model: A served name or a LoRA adapter; by default, the server's own model.
        timeout: Seconds that the server may stay silent; `None` waits for ever.
        max_retries: Further tries after a 429, a 503, a 529 or a broken connection.
        max_concurrency: The most requests in flight at once. One with k prompts takes min(k, 4)
            of these slots.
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
        self._max_prompts = check_count("max_prompts_per_request", max_prompts_per_request)
        self._concurrency = check_count("max_concurrency", max_concurrency)
        self._model, self._progress, self._encoding = model, progress, encoding or "binary"
        connection = (base_url, api_key, timeout, max_retries, self._concurrency)
        if frontend == "dynamo":  # which has no binary replies, and keeps one prompt's rows
            self._max_prompts, self._encoding = 1, encoding or "base64"
            self._transport: Transport = DynamoTransport(model, *connection)
        else:
            self._transport = Transport(*connection)
        self._fetching_head = asyncio.Lock()

    async def score(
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
        if lora is not None:
            raise OptionError(
                "lora", "is for a local engine. Name the adapter as the client's model."
            )
        windows = inputs.read_windows(window, stride)
        options = inputs.read_options(tools, template_kwargs, assistant_only, allow_dropped)
        items = inputs.read_items(prompts, completions, views, view, options)
        scoring = ServerScoring(self._transport, self._model, self._encoding, windows)
        with self._call(scoring.plan.completed, len(items)) as call:
            await scoring.run(items, call, self._max_prompts)
            return call.results()

    async def generate(self, prompts: Texts, logits: Ask, **options: Any) -> list[Reply]:
        """Each prompt's reply, in order. `options` are the other fields of `/v1/completions`."""
        body = self._body(ask := parse_params(logits), **options, stream=False)
        entries = []
        for index, prompt in enumerate(inputs.as_list(prompts)):
            with inputs.noting_index(index):
                entries.append(Entry(_plain(prompt), [index]))
        # The size of prompt logprobs is unknown here, and may be that of dense rows.
        can_share = body["return_token_ids"] and options.get("prompt_logprobs") is None
        most = self._max_prompts if can_share and not any(map(body.get, _FOR_ONE_PROMPT)) else 1
        packed = list(batches.pack(entries, functools.partial(_size, ask, options), most))
        return await self._send_all("completions", body, "prompt", packed)

    @overload
    async def chat(self, messages: Messages, logits: Ask, **options: Any) -> Reply: ...

    @overload
    async def chat(
        self, messages: Sequence[Messages], logits: Ask, **options: Any
    ) -> list[Reply]: ...

    async def chat(self, messages: Any, logits: Ask, **options: Any) -> Reply | list[Reply]:
        """A conversation's reply, or a list of replies for a list of conversations.

        `options` are the other fields of `/v1/chat/completions`.
        """
        body = self._body(logits, **options, stream=False)
        if isinstance(messages, list | tuple) and (
            not messages or isinstance(messages[0], list | tuple)
        ):
            packed = [[Entry(each, [index])] for index, each in enumerate(messages)]
            return await self._send_all("chat/completions", body, "messages", packed)
        return await self._post("chat/completions", body | {"messages": messages})

    def stream(self, prompt: TextOrIds, logits: Ask, **options: Any) -> AsyncGenerator[Reply, None]:
        """Like `generate` for one prompt, but yields each chunk. Closing it ends the request."""
        body = self._body(logits, **options, prompt=_plain(prompt), stream=True)
        return self._replies("completions", body)

    def stream_chat(
        self, messages: Messages, logits: Ask, **options: Any
    ) -> AsyncGenerator[Reply, None]:
        """Like `chat`, but yields each chunk."""
        body = self._body(logits, **options, messages=messages, stream=True)
        return self._replies("chat/completions", body)

    async def head(self) -> Head:
        """The served model's head, which turns hidden states into logits.

        The server needs the setting `serve_head`. The same object comes back until its weights
        change.
        """
        async with self._fetching_head:
            return await served.head(self._transport, self)

    async def close(self) -> None:
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _body(self, logits: Ask, **options: Any) -> dict[str, Any]:
        params = parse_params(logits)
        ask: dict[str, Any] = {part: view_options(view) for part, view in views_of(params).items()}
        needs_json = options.get("stream") or options.get("prompt_logprobs") is not None
        usual = "base64" if needs_json and self._encoding == "binary" else self._encoding
        ask["encoding"] = params.encoding or usual
        if params.in_prompt_logprobs:
            ask["in_prompt_logprobs"] = True
        # With the flag, vLLM leaves out an echoed prompt's text.
        defaults = {"model": self._model, "return_token_ids": not options.get("echo")}
        return defaults | options | {"logits": ask}

    async def _post(self, path: str, body: dict[str, Any]) -> Reply:
        [reply] = [reply async for reply in self._replies(path, body)]
        return reply

    async def _replies(self, path: str, body: dict[str, Any]) -> AsyncGenerator[Reply, None]:
        awaited = _parts(body)
        async with contextlib.aclosing(self._transport.replies(path, body)) as responses:
            async for response in responses:
                require_list(response, "choices")
                with decoding():
                    reply = Reply.read(response)
                awaited -= reply.parts()
                # Every part has begun by the first choice's first token: no need to read on.
                if awaited and any(c.index == 0 and c.token_ids for c in reply.outputs):
                    break
                yield reply
        _check_none_missing(awaited)

    async def _send_all(
        self, path: str, body: dict[str, Any], field: str, packed: list[list[Entry]]
    ) -> list[Reply]:
        """Each entry's value goes in `field`, or in a list there if its request has several."""
        completed: dict[int, Reply] = {}

        async def send(batch: list[Entry]) -> None:
            if len(batch) == 1:
                [entry] = batch
                completed[entry.indexes[0]] = await self._post(path, body | {field: entry.value})
                return
            own_fields = {field: [entry.value for entry in batch]}
            several = body | own_fields | {"logits": body["logits"] | batches.several_prompts()}
            response = await self._transport.post(path, several, can_halve=True)
            require_list(response, "choices")
            with decoding():
                _check_none_missing(_parts(body) - Reply.read(response).parts())
                own = list(map(Reply.read, replies.split(response, len(batch), body.get("n") or 1)))
            completed.update(zip((entry.indexes[0] for entry in batch), own, strict=True))

        with self._call(completed, sum(map(len, packed))) as call:
            await call.run(packed, send)
            return call.results()

    def _call(self, completed: dict[int, _T], count: int) -> ListCall[_T]:
        return ListCall(completed, count, self._concurrency, self._progress)


def _parts(body: dict[str, Any]) -> set[str]:
    return {part for part in PARTS if part in body["logits"]}


def _check_none_missing(parts: set[str]) -> None:
    if parts:
        raise ServerError(NO_PLUGIN.format(field=ATTRIBUTES[min(parts)]))


def _size(ask: LogitsParams, options: dict[str, Any], entry: Entry) -> batches.Size:
    """Options that are not integers are left for the server to refuse."""
    n = options["n"] if is_integer(options.get("n")) else 1
    given = options.get("max_tokens")
    max_tokens = options["max_tokens"] if is_integer(given) else _DEFAULT_MAX_TOKENS
    tokens, size, is_text = batches.size_of_prompt(entry.value, ask.prompt)
    for view in filter(None, (ask.output, ask.processed)):
        size += batches.result_bytes(view, max_tokens)
    if is_integer(options.get("logprobs")):
        size += max_tokens * options["logprobs"] * _BYTES_PER_LOGPROB
    return batches.Size(tokens + n * max_tokens, n * size, is_text)


def _plain(prompt: Any) -> str | list[int]:
    return read_text(prompt, "A prompt", "a text, or a list of one or more token ids")
