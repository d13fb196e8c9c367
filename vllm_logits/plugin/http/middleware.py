"""The innermost ASGI layer: it sees each reply leave, whether or not anyone reads it."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm_logits.plugin.admit import serving_http
from vllm_logits.plugin.http.limits import InflightBudget
from vllm_logits.plugin.http.metrics import metrics
from vllm_logits.wire import PIECE_BYTES, Piece

logger = logging.getLogger("vllm.logits")

SCOPE_KEY = "vllm_logits"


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
        rewrite: If set, makes the reply from vLLM's own, which has no logits.
        is_large: Whether to encode off the event loop.
    """

    def __init__(self, budget: InflightBudget, send: Send) -> None:
        self.budget = budget
        self.cleanup = contextlib.ExitStack()
        self.rewrite: Callable[[bytes], Body] | None = None
        self.is_large = False
        self._send = send
        self._encoding: str | None = None
        self._timeout = 0
        self._held: list[Message] = []
        self.stalled = False

    def begin(self, encoding: str, stall_timeout: int) -> None:
        self._encoding, self._timeout = encoding, stall_timeout

    async def send(self, message: Message) -> None:
        if self._encoding is None:
            await self._send(message)
        elif self.rewrite is not None:
            self._held.append(message)
        elif message["type"] == "http.response.body":
            await self._write(message.get("body", b""), message.get("more_body", False))
        else:
            if message.get("status") == HTTPStatus.TOO_MANY_REQUESTS:
                MutableHeaders(scope=message)["retry-after"] = "1"
            elif message.get("status") != HTTPStatus.OK:
                self._encoding = None
            await self._send(message)

    async def send_rewritten(self, receive: Receive) -> None:
        if self.rewrite is None or not self._held:
            return
        start, *parts = self._held
        if not (stock := b"".join(part["body"] for part in parts)):  # the client has gone
            return
        body = await self._run(self.rewrite, stock)
        headers = MutableHeaders(scope=start)
        headers["content-type"] = body.content_type
        del headers["content-length"]
        if body.length is not None:
            headers["content-length"] = str(body.length)
        await self._send(start)
        disconnect = asyncio.ensure_future(receive())
        self.cleanup.callback(disconnect.cancel)
        while not disconnect.done() and (batch := await self._run(_next_batch, body.pieces)):
            await self._write(batch, more=True)
        await self._write(b"", more=False)

    def close(self) -> None:
        self.rewrite, self._held = None, []
        self.cleanup.close()

    async def _run(self, work: Callable[[Any], Any], argument: Any) -> Any:
        return await asyncio.to_thread(work, argument) if self.is_large else work(argument)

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
            metrics().bytes.labels(self._encoding).inc(len(piece))


class ReplyMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app, self._budget = app, InflightBudget()
        metrics()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        writer = scope[SCOPE_KEY] = ReplyWriter(self._budget, send)
        token = serving_http.set(True)
        try:
            await self._app(scope, receive, writer.send)
            await writer.send_rewritten(receive)
        except Exception:
            if not writer.stalled:
                raise
            metrics().refusals.labels("stalled").inc()
            logger.warning("Dropped a reply with logits: its client stopped reading.")
        finally:
            writer.close()
            serving_http.reset(token)


def add_middleware(add_stock: Callable[..., None], args: Any, app: Any, *rest: Any) -> None:
    """Added before vLLM's and the user's layers, it lies inside them all."""
    app.add_middleware(ReplyMiddleware)
    add_stock(args, app, *rest)


def _next_batch(pieces: Iterator[Piece]) -> bytes:
    batch, size = [], 0
    while size < PIECE_BYTES and (piece := next(pieces, None)) is not None:
        batch.append(piece)
        size += len(piece)
    return b"".join(batch)
