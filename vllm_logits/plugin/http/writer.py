"""Makes our responses, sends a reply in bounded pieces, and drops a client that stops reading."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any, NamedTuple

import orjson
from starlette.datastructures import MutableHeaders
from starlette.responses import Response
from starlette.types import Message, Receive, Send

from vllm_logits.plugin.serving.metrics import metrics
from vllm_logits.protocol.wire import PIECE_BYTES, Bytes

WRITER_KEY = "vllm_logits.writer"  # A request's ASGI scope holds its `ReplyWriter` under this key.


class Body(NamedTuple):
    content_type: str
    length: int | None
    pieces: Iterator[Bytes]


class ReplyWriter:
    """Sends one HTTP request's reply, which it leaves untouched unless a handler calls `begin`.

    Attributes:
        cleanup: Its callbacks run once the reply has been sent, or has failed.
        make_body: If set, this makes the body, and vLLM's own response gives only the headers.
        is_large: Whether to encode the body on a thread, to keep the event loop free.
    """

    def __init__(self, send: Send) -> None:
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
        status = message.get("status")  # Only a reply's first message has a status.
        if self._encoding is None:  # The reply has no logits.
            await self._send(message)
        elif status is not None and status != HTTPStatus.OK:
            if status == HTTPStatus.TOO_MANY_REQUESTS:
                MutableHeaders(scope=message)["retry-after"] = "1"
            self._encoding = None
            await self._send(message)
        elif self.make_body is not None:  # `send_own_body` will use these headers.
            self._start = self._start or message
        elif status is None:  # The message is a piece of the body, such as a stream's chunk.
            await self._write(message.get("body", b""), message.get("more_body", False))
        else:
            await self._send(message)

    async def send_own_body(self, receive: Receive) -> None:
        """Sends the result of `make_body`, if that is set, until the client hangs up."""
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
        # Only a binary body has a known length. Its pieces are raw bytes, and need no encoding.
        while not disconnect.done() and (
            batch := next_batch() if body.length is not None else await self._run(next_batch)
        ):
            await self._write(batch, more=True)
            await asyncio.sleep(0)  # A write to a fast client would never yield to other requests.
        await self._write(b"", more=False)

    def close(self) -> None:
        self.make_body = None
        self.cleanup.close()

    async def _run(self, work: Callable[[], Any]) -> Any:
        return await asyncio.to_thread(work) if self.is_large else work()

    async def _write(self, data: bytes, more: bool) -> None:
        """Writes bounded pieces, since the ASGI server buffers a whole message before it blocks."""
        for first in range(0, len(data) or 1, 2 * PIECE_BYTES):
            piece = data[first : first + 2 * PIECE_BYTES]
            more_body = more or first + len(piece) < len(data)
            message = {"type": "http.response.body", "body": piece, "more_body": more_body}
            try:
                async with asyncio.timeout(self._timeout):
                    await self._send(message)
            except TimeoutError:  # This is an OSError, which Starlette takes for a lost client.
                self.stalled = True
                raise
            metrics().bytes[str(self._encoding)].inc(len(piece))


def json_response(content: dict[str, Any], status: int = HTTPStatus.OK) -> Response:
    encoded = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(encoded, int(status), media_type="application/json")


def error_response(message: str, status: HTTPStatus, param: str | None = None) -> Response:
    """Returns an error in vLLM's format. By its `type`, "NotFoundError" for a 404, our client tells
    an unknown model from a missing route.
    """
    kind = status.phrase.replace(" ", "") + "Error"
    error = {"message": message, "type": kind, "param": param, "code": status.value}
    return json_response({"error": error}, status)


def _next_batch(pieces: Iterator[Bytes]) -> bytes:
    batch, size = [], 0
    while size < PIECE_BYTES and (piece := next(pieces, None)) is not None:
        batch.append(piece)
        size += len(piece)
    return b"".join(batch)
