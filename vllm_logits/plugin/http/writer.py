"""Sends a reply in bounded pieces, and drops a reader that stalls."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Receive, Send

from vllm_logits.plugin.serving.limits import InflightBudget
from vllm_logits.plugin.serving.metrics import metrics
from vllm_logits.protocol.wire import PIECE_BYTES, Piece

WRITER_KEY = "vllm_logits.writer"  # of a request's `ReplyWriter`, in its ASGI scope


@dataclass
class Body:
    content_type: str
    length: int | None
    pieces: Iterator[Piece]


class Stalled(OSError):
    """Starlette takes an OSError from `send` to mean that the client is gone."""


class ReplyWriter:
    """Sends one HTTP request's reply, which it leaves untouched unless a handler calls `begin`.

    Attributes:
        cleanup: Runs when the reply is out, or never will be.
        make_body: If set, makes the body, and vLLM's own response gives only the headers.
        is_large: Whether to encode off the event loop.
    """

    def __init__(self, budget: InflightBudget, send: Send) -> None:
        self.budget = budget
        self.cleanup = contextlib.ExitStack()
        self.make_body: Callable[[], Body] | None = None
        self.is_large = self.stalled = False
        self._send = send
        self._encoding: str | None = None
        self._timeout = 0
        self._start: Message | None = None

    def begin(self, encoding: str, stall_timeout: int) -> None:
        self._encoding, self._timeout = encoding, stall_timeout

    async def send(self, message: Message) -> None:
        status = message.get("status")  # which only the first message has
        if self._encoding is None:  # nobody asked for logits
            await self._send(message)
        elif status is not None and status != HTTPStatus.OK:
            if status == HTTPStatus.TOO_MANY_REQUESTS:
                MutableHeaders(scope=message)["retry-after"] = "1"
            self._encoding = None
            await self._send(message)
        elif self.make_body is not None:  # `send_own_body` will use these headers
            self._start = self._start or message
        elif status is None:  # a chunk of a stream
            await self._write(message.get("body", b""), message.get("more_body", False))
        else:
            await self._send(message)

    async def send_own_body(self, receive: Receive) -> None:
        if self.make_body is None or self._start is None:
            return
        body = await self._run(self.make_body)
        headers = MutableHeaders(scope=self._start)
        headers["content-type"] = body.content_type
        del headers["content-length"]
        if body.length is not None:
            headers["content-length"] = str(body.length)
        await self._send(self._start)
        disconnect = asyncio.ensure_future(receive())
        self.cleanup.callback(disconnect.cancel)
        next_batch = functools.partial(_next_batch, body.pieces)
        # Pieces of a known length are the tensors' own bytes, and take no time to make.
        while not disconnect.done() and (
            batch := next_batch() if body.length is not None else await self._run(next_batch)
        ):
            await self._write(batch, more=True)
            await asyncio.sleep(0)  # a write to a quick reader never yields to other requests
        await self._write(b"", more=False)

    def close(self) -> None:
        self.make_body = None
        self.cleanup.close()

    async def _run(self, work: Callable[[], Any]) -> Any:
        return await asyncio.to_thread(work) if self.is_large else work()

    async def _write(self, data: bytes, more: bool) -> None:
        """In bounded pieces: the server buffers each one whole, and only then waits."""
        for first in range(0, len(data) or 1, 2 * PIECE_BYTES):
            piece = data[first : first + 2 * PIECE_BYTES]
            more_body = more or first + len(piece) < len(data)
            try:
                async with asyncio.timeout(self._timeout):
                    await self._send(
                        {"type": "http.response.body", "body": piece, "more_body": more_body}
                    )
            except TimeoutError:
                self.stalled = True
                raise Stalled from None
            metrics().bytes[str(self._encoding)].inc(len(piece))


def _next_batch(pieces: Iterator[Piece]) -> bytes:
    batch, size = [], 0
    while size < PIECE_BYTES and (piece := next(pieces, None)) is not None:
        batch.append(piece)
        size += len(piece)
    return b"".join(batch)
