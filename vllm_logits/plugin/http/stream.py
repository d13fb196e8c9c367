"""Adds logits to a stream.

vLLM's generator turns each engine output into chunks, or into none while a parser holds text
back. Once it asks for the next output, we know which: a token's rows join its chunk if there is
one, and otherwise get a chunk of their own, as prompt rows always do.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

import orjson

from vllm_logits.plugin.compat import versions
from vllm_logits.plugin.frontend.admit import prompt_length
from vllm_logits.plugin.http.reply import encode_chunk, generated_fields, size_of
from vllm_logits.plugin.http.tee import LogitsTee

_PROMPT_CHUNK_BYTES = 4 << 20  # clients hold a whole chunk, and some parse it in quadratic time

Frames = AsyncGenerator[str | bytes, None]


def completion_stream(
    build: Callable[..., Frames],
    handler: Any,
    request: Any,
    engine_inputs: Any,
    result_generator: Any,
    request_id: str,
    created_time: int,
    model_name: str,
    *args: Any,
    **kwargs: Any,
) -> Frames:
    def stock(results: Any) -> Frames:
        named = (request_id, created_time, model_name)
        return build(handler, request, engine_inputs, results, *named, *args, **kwargs)

    if not isinstance(handler.engine_client, LogitsTee):
        return stock(result_generator)
    chunk_fields = _chunk_fields(request_id, "text_completion", created_time, model_name)
    stream = _Stream(handler, request, request.n or 1, chunk_fields, {"text": ""})
    return stream.frames(stock, result_generator)


def chat_stream(
    build: Callable[..., Frames],
    handler: Any,
    request: Any,
    result_generator: Any,
    request_id: str,
    model_name: str,
    *args: Any,
    **kwargs: Any,
) -> Frames:
    def stock(results: Any) -> Frames:
        return build(handler, request, results, request_id, model_name, *args, **kwargs)

    if not isinstance(handler.engine_client, LogitsTee):
        return stock(result_generator)
    chunk_fields = _chunk_fields(request_id, "chat.completion.chunk", int(time.time()), model_name)
    stream = _Stream(handler, request, request.n or 1, chunk_fields, {"delta": {}})
    return stream.frames(stock, result_generator)


def token_stream(
    build: Callable[..., Frames],
    handler: Any,
    request: Any,
    result_generator: Any,
    request_id: str,
    *args: Any,
    **kwargs: Any,
) -> Frames:
    def stock(results: Any) -> Frames:
        return build(handler, request, results, request_id, *args, **kwargs)

    if not isinstance(handler.engine_client, LogitsTee):
        return stock(result_generator)
    mode = versions.output_mode(request)
    chunk_fields = {"request_id": request_id, "usage": None} | (
        {"output_mode": mode} if mode else {}
    )
    by_mode: dict[str | None, Any] = {"text": {"text": ""}, "derender": {"delta": {}}}
    choice_fields = {"token_ids": []} | by_mode.get(mode, {})
    stream = _Stream(handler, request, request.sampling_params.n, chunk_fields, choice_fields)
    return stream.frames(stock, result_generator)


class _Stream:
    """A chunk of our own has `chunk_fields`, and one choice with `choice_fields`."""

    def __init__(
        self,
        handler: Any,
        request: Any,
        n: int,
        chunk_fields: dict[str, Any],
        choice_fields: dict[str, Any],
    ) -> None:
        self._tee: LogitsTee = handler.engine_client
        self._n, self._chunk_fields, self._choice_fields = n, chunk_fields, choice_fields
        options = request.stream_options
        self._has_usage = getattr(handler, "enable_force_include_usage", False) or bool(
            options and options.include_usage and options.continuous_usage_stats
        )
        self._has_ids = bool(request.return_token_ids)
        self._begun: set[int] = set()  # the choices that have had prompt rows
        self._moved_ids: set[int] = set()  # those whose prompt ids vLLM must not send again
        self._generated: Counter[int] = Counter()  # tokens, by choice
        self._held: list[Any] = []  # what vLLM has made of the current output
        self._ready: asyncio.Queue[str | bytes | Exception | None] = asyncio.Queue(maxsize=1)

    async def frames(self, stock: Callable[[Any], Frames], results: Any) -> Frames:
        # A task of its own, since prompt rows go out while vLLM's generator has nothing to say.
        pump = asyncio.create_task(self._pump(stock, results))
        self._tee.writer.cleanup.callback(pump.cancel)
        while (frame := await self._ready.get()) is not None:
            if isinstance(frame, Exception):
                raise frame
            yield frame

    async def _pump(self, stock: Callable[[Any], Frames], results: Any) -> None:
        try:
            async with contextlib.aclosing(results):  # which aborts what is still running
                async for frame in stock(self._follow(results)):
                    self._held.append(frame)
            for last in (*self._held, None):
                await self._ready.put(last)
        except asyncio.CancelledError:
            # The reader has gone. If the task ended with this exception, it would keep the frames
            # and their rows until a garbage collection, which an idle server never runs.
            while not self._ready.empty():
                self._ready.get_nowait()
        except Exception as error:
            await self._ready.put(error)

    async def _follow(self, results: Any) -> AsyncIterator[Any]:
        async for item in results:
            prompt, output = item if self._tee.lists_prompts else (0, item)
            if output.prompt_logits is not None:
                await self._send_prompt(prompt * self._n, output)
            if output.outputs:
                yield item
                await self._send_generated(prompt * self._n, output.outputs)

    async def _send_prompt(self, first_choice: int, output: Any) -> None:
        rows, output.prompt_logits = output.prompt_logits, None  # vLLM's generators keep `output`
        at_once = max(1, _PROMPT_CHUNK_BYTES * len(rows) // max(1, size_of(rows)))
        if rows.pooled is not None:  # which a slice would lose
            at_once = max(1, len(rows))
        copies = self._n if self._tee.lists_prompts else 1
        for first in range(0, len(rows), at_once):
            piece = rows[first : first + at_once]
            for index in range(first_choice, first_choice + copies):
                chunk = self._empty_chunk(index)
                holder = chunk["choices"][0] if self._tee.lists_prompts else chunk
                holder["prompt_logits"] = piece
                if self._has_ids and index not in self._begun:  # a choice's first chunk has them
                    holder["prompt_token_ids"] = self._prompt_of(index).get("prompt_token_ids")
                    self._moved_ids.add(index)
                self._begun.add(index)
                await self._send(chunk)

    async def _send_generated(self, first_choice: int, completions: list[Any]) -> None:
        chunks = [orjson.loads(frame.removeprefix("data: ")) for frame in self._held]
        self._held.clear()
        if self._moved_ids:
            self._drop_moved_ids(chunks)
        latest = {choice["index"]: choice for chunk in chunks for choice in chunk["choices"]}
        for completion in completions:
            index = first_choice + completion.index
            self._generated[index] += len(completion.token_ids)
            fields, reason = generated_fields(completion), completion.finish_reason
            # Older releases make no chunk for a choice that ends without any tokens.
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
        for chunk in chunks:
            for holder in chunk["choices"] if self._tee.lists_prompts else [chunk]:
                index = holder.get("index", 0)
                if index in self._moved_ids and holder.get("prompt_token_ids") is not None:
                    holder["prompt_token_ids"] = None
                    self._moved_ids.remove(index)

    async def _send(self, chunk: dict[str, Any]) -> None:
        await self._ready.put(b"data: %b\n\n" % await encode_chunk(chunk, self._tee.encoding))

    def _empty_chunk(self, index: int) -> dict[str, Any]:
        choice = {"index": index, **self._choice_fields, "logprobs": None, "finish_reason": None}
        # A reader may then join the ids of all chunks. vLLM sends none while it hides reasoning.
        if self._has_ids and not self._tee.hides_reasoning:
            choice["token_ids"] = []
        chunk = self._chunk_fields | {"choices": [choice]}
        if self._has_usage:
            prompt, generated = prompt_length(self._prompt_of(index)), self._generated[index]
            chunk["usage"] = {
                "prompt_tokens": prompt,
                "total_tokens": prompt + generated,
                "completion_tokens": generated,
            }
        return chunk

    def _prompt_of(self, choice: int) -> Any:
        return self._tee.prompts[choice // self._n]


def _chunk_fields(request_id: str, kind: str, created: int, model: str) -> dict[str, Any]:
    return {"id": request_id, "object": kind, "created": created, "model": model}
