"""Adds logits to a stream.

vLLM's generator turns each engine output into chunks, or into none while a parser holds text back.
Once it asks for the next output, we know which it was. A token's rows then join that token's chunk
if there is one, and otherwise get a chunk of their own. Prompt rows always get their own chunks.
A frame is one server-sent event: `data: ` and the chunk's JSON.
"""

import asyncio
import contextlib
import functools
import inspect
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

import orjson

from vllm_logits.logits import aggregates
from vllm_logits.plugin.compat import versions
from vllm_logits.plugin.frontend.admit import prompt_length
from vllm_logits.plugin.http.interceptor import LogitsInterceptor
from vllm_logits.plugin.serving.encoding import encode_chunk, generated_fields, size_of

_PROMPT_CHUNK_BYTES = 4 << 20  # Clients hold a whole chunk, and some parse it in quadratic time.
_signature = functools.cache(inspect.signature)

Frames = AsyncGenerator[str | bytes]
# What a route's chunks look like: `n`, the fields of a chunk, and those of a choice with no tokens.
_Layout = tuple[int, dict[str, Any], dict[str, Any]]


def _completion_layout(request: Any, request_id: str, **rest: Any) -> _Layout:
    chunk = {"id": request_id, "object": "text_completion", "created": rest["created_time"]}
    return request.n or 1, chunk | {"model": rest["model_name"]}, {"text": ""}


def _chat_layout(request: Any, request_id: str, **rest: Any) -> _Layout:
    chunk = {"id": request_id, "object": "chat.completion.chunk", "created": int(time.time())}
    return request.n or 1, chunk | {"model": rest["model_name"]}, {"delta": {}}


def _token_layout(request: Any, request_id: str, **rest: Any) -> _Layout:
    mode = versions.output_mode(request)
    chunk = {"request_id": request_id, "usage": None} | ({"output_mode": mode} if mode else {})
    by_mode: dict[str | None, Any] = {"text": {"text": ""}, "derender": {"delta": {}}}
    return request.sampling_params.n, chunk, {"token_ids": []} | by_mode.get(mode, {})


def _add_logits(
    layout: Callable[..., _Layout], build: Any, handler: Any, *args: Any, **kwargs: Any
) -> Any:
    """Wraps `build`, a handler's stream generator, which reads the engine's outputs from its
    argument `result_generator`. `layout` gets all of its arguments by name.
    """
    if not isinstance(handler.engine_client, LogitsInterceptor):
        return build(handler, *args, **kwargs)
    call = _signature(build).bind(handler, *args, **kwargs)

    def stock(results: Any) -> Any:
        call.arguments["result_generator"] = results
        return build(*call.args, **call.kwargs)

    stream = _Stream(handler, call.arguments["request"], layout(**call.arguments))
    return stream.frames(stock, call.arguments["result_generator"])


completion_stream = functools.partial(_add_logits, _completion_layout)
chat_stream = functools.partial(_add_logits, _chat_layout)
token_stream = functools.partial(_add_logits, _token_layout)


class _Stream:
    """Merges the rows of one request into the chunks that vLLM makes for it."""

    def __init__(self, handler: Any, request: Any, layout: _Layout) -> None:
        self._engine: LogitsInterceptor = handler.engine_client
        self._options = self._engine.options
        self._n, self._chunk_fields, self._choice_fields = layout
        options = request.stream_options
        self._has_usage = getattr(handler, "enable_force_include_usage", False) or bool(
            options and options.include_usage and options.continuous_usage_stats
        )
        self._has_ids = bool(request.return_token_ids)
        self._begun: set[int] = set()  # These choices have been sent some prompt rows.
        self._moved_ids: set[int] = set()  # We sent these choices' prompt ids, so vLLM must not.
        self._generated: Counter[int] = Counter()  # This counts each choice's tokens.
        self._held: list[Any] = []  # vLLM has made these frames of the current output.
        self._ready: asyncio.Queue[str | bytes | Exception | None] = asyncio.Queue(maxsize=1)

    async def frames(self, stock: Callable[[Any], Frames], results: Any) -> Frames:
        # vLLM's generator runs in another task, since prompt rows go out while it yields nothing.
        pump = asyncio.create_task(self._pump(stock, results))
        self._engine.writer.cleanup.callback(pump.cancel)
        while (frame := await self._ready.get()) is not None:
            if isinstance(frame, Exception):
                raise frame
            yield frame

    async def _pump(self, stock: Callable[[Any], Frames], results: Any) -> None:
        try:
            async with contextlib.aclosing(results):  # Closing aborts the unfinished requests.
                async for frame in stock(self._follow(results)):
                    self._held.append(frame)
            for last in (*self._held, None):
                await self._ready.put(last)
        except asyncio.CancelledError:
            # The client has gone. A task that ended with this exception would keep its local
            # variables, and so the rows, until a garbage collection. An idle server runs none.
            while not self._ready.empty():
                self._ready.get_nowait()
        except Exception as error:
            await self._ready.put(error)

    async def _follow(self, results: Any) -> AsyncIterator[Any]:
        """Feeds the engine's outputs to vLLM's generator, and sends the rows of each."""
        async for item in results:
            prompt, output = item if self._options.lists_prompts else (0, item)
            if output.prompt_logits is not None:
                await self._send_prompt(prompt * self._n, output)
            if output.outputs:
                yield item
                await self._send_generated(prompt * self._n, output.outputs)

    async def _send_prompt(self, first_choice: int, output: Any) -> None:
        # vLLM's generators keep `output` alive, so the rows are taken off it.
        rows, output.prompt_logits = output.prompt_logits, None
        at_once = max(1, _PROMPT_CHUNK_BYTES * len(rows) // max(1, size_of(rows)))
        if aggregates(rows):  # A slice would lose these arrays over all rows, such as `pooled`.
            at_once = max(1, len(rows))
        copies = self._n if self._options.lists_prompts else 1
        for first in range(0, len(rows), at_once):
            piece = rows[first : first + at_once]
            for index in range(first_choice, first_choice + copies):
                chunk = self._empty_chunk(index)
                holder = chunk["choices"][0] if self._options.lists_prompts else chunk
                holder["prompt_logits"] = piece
                if self._has_ids and index not in self._begun:  # The first chunk carries the ids.
                    holder["prompt_token_ids"] = self._prompt_of(index).get("prompt_token_ids")
                    self._moved_ids.add(index)
                self._begun.add(index)
                await self._send(chunk)

    async def _send_generated(self, first_choice: int, completions: list[Any]) -> None:
        """Sends the frames that vLLM has made of one output, with that output's rows added."""
        chunks = [orjson.loads(frame.removeprefix("data: ")) for frame in self._held]
        self._held.clear()
        if self._moved_ids:
            self._drop_moved_ids(chunks)
        latest = {choice["index"]: choice for chunk in chunks for choice in chunk["choices"]}
        for completion in completions:
            index = first_choice + completion.index
            self._generated[index] += len(completion.token_ids)
            fields, reason = generated_fields(completion), completion.finish_reason
            # Older vLLM releases make no chunk for a choice that ends without any tokens.
            is_unannounced = reason is not None and not self._generated[index]
            if index not in latest and (fields or is_unannounced):
                chunks.append(self._empty_chunk(index))
                [latest[index]] = chunks[-1]["choices"]
                latest[index]["finish_reason"] = reason if is_unannounced else None
            if fields:
                latest[index] |= fields | {"token_ids": completion.token_ids}
        for chunk in chunks:
            await self._send(chunk)

    def _drop_moved_ids(self, chunks: list[dict[str, Any]]) -> None:
        """Removes from vLLM's chunks the prompt ids that our chunk of prompt rows has sent."""
        for chunk in chunks:
            for holder in chunk["choices"] if self._options.lists_prompts else [chunk]:
                index = holder.get("index", 0)
                if index in self._moved_ids and holder.get("prompt_token_ids") is not None:
                    holder["prompt_token_ids"] = None
                    self._moved_ids.remove(index)

    async def _send(self, chunk: dict[str, Any]) -> None:
        await self._ready.put(b"data: %b\n\n" % await encode_chunk(chunk, self._options.encoding))

    def _empty_chunk(self, index: int) -> dict[str, Any]:
        choice = {"index": index, **self._choice_fields, "logprobs": None, "finish_reason": None}
        # An empty list lets a client join the ids of all chunks. Hidden reasoning omits all ids.
        if self._has_ids and not self._options.hides_reasoning:
            choice["token_ids"] = []
        chunk = self._chunk_fields | {"choices": [choice]}
        if self._has_usage:
            prompt, generated = prompt_length(self._prompt_of(index)), self._generated[index]
            counts = {"prompt_tokens": prompt, "completion_tokens": generated}
            chunk["usage"] = counts | {"total_tokens": prompt + generated}
        return chunk

    def _prompt_of(self, choice: int) -> Any:
        return self._engine.prompts[choice // self._n]
