"""Refuses a `"logits"` field on any route that would silently ignore it.

Each POST request gets a guard, which a handler that serves the field dismisses. If the guard is
still there when a request with the field reaches the engine or begins its reply, it is refused.
"""

import json
from http import HTTPStatus

from starlette.types import Message, Receive, Scope, Send

from vllm_logits.plugin.frontend.admit import ONLY_OUR_ROUTES
from vllm_logits.plugin.http.writer import error_response
from vllm_logits.plugin.serving.metrics import metrics

GUARD_KEY = "vllm_logits.guard"  # A request's ASGI scope holds its `FieldGuard` under this key.


class FieldGuard:
    """Wraps one request's `receive` to keep a copy of its body, and `send` to replace its reply."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.refused = False  # This turns True if our 400 replaces the route's own reply.
        self._scope, self._receive, self._send = scope, receive, send
        self._pieces: list[bytes] = []
        self._is_unhandled: bool | None = None

    async def receive(self) -> Message:
        message = await self._receive()
        if self._is_unhandled is None:
            self._pieces.append(message.get("body", b""))
        return message

    async def send(self, message: Message) -> None:
        """Sends a 400 instead if the field was ignored, unless the reply is itself a 4xx."""
        if "status" in message and message["status"] // 100 != 4 and self.has_unhandled_field():
            self.refused = True
            metrics().refusals["invalid"].inc()
            response = error_response(f"logits {ONLY_OUR_ROUTES}", HTTPStatus.BAD_REQUEST, "logits")
            await response(self._scope, self._receive, self._send)
        elif not self.refused:
            await self._send(message)

    def dismiss(self) -> None:
        self._is_unhandled, self._pieces = False, []

    def has_unhandled_field(self) -> bool:
        if self._is_unhandled is None:
            self._is_unhandled, self._pieces = _has_field(b"".join(self._pieces)), []
        return self._is_unhandled


def _has_field(body: bytes) -> bool:
    if body.startswith(b"--"):  # The body is a multipart form, as on the audio routes.
        return b'; name="logits"' in body or b'; name="logits[' in body
    if b'"logits"' not in body:  # Most bodies need not be parsed.
        return False
    try:
        fields = json.loads(body)
    except ValueError:
        return False
    return isinstance(fields, dict) and fields.get("logits") is not None
