"""Finds a `"logits"` field that its route would ignore, whatever the route.

A handler that serves the field claims it. If none has by the time that the request reaches the
engine, or that its reply begins, the request is refused.
"""

import json
from http import HTTPStatus

from starlette.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send

from vllm_logits.plugin.frontend.admit import ONLY_OUR_ROUTES
from vllm_logits.plugin.serving.metrics import metrics

FIELD_KEY = "vllm_logits.field"  # of a request's `FieldWatch`, in its ASGI scope


class FieldWatch:
    """Keeps a request's body as its route reads it, to tell whether it has an unclaimed field.

    Attributes:
        refused: Whether a 400 went out in place of the route's own reply.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.refused = False
        self._scope, self._receive, self._send = scope, receive, send
        self._pieces: list[bytes] = []
        self._is_unclaimed: bool | None = None

    async def receive(self) -> Message:
        message = await self._receive()
        if self._is_unclaimed is None:
            self._pieces.append(message.get("body", b""))
        return message

    async def send(self, message: Message) -> None:
        """A route's own refusal goes out as it is."""
        if "status" in message and message["status"] // 100 != 4 and self.is_unclaimed():
            self.refused = True
            metrics().refusals["invalid"].inc()
            error = {"message": f"logits {ONLY_OUR_ROUTES}", "type": "BadRequestError"}
            content = {"error": {**error, "param": "logits", "code": HTTPStatus.BAD_REQUEST.value}}
            response = JSONResponse(content, HTTPStatus.BAD_REQUEST)
            await response(self._scope, self._receive, self._send)
        elif not self.refused:
            await self._send(message)

    def claim(self) -> None:
        self._is_unclaimed, self._pieces = False, []

    def is_unclaimed(self) -> bool:
        if self._is_unclaimed is None:
            self._is_unclaimed, self._pieces = _has_field(b"".join(self._pieces)), []
        return self._is_unclaimed


def _has_field(body: bytes) -> bool:
    """A body that lacks the name is not parsed."""
    if body.startswith(b"--"):  # a form, as the audio routes take
        return b'; name="logits"' in body or b'; name="logits[' in body
    if b'"logits"' not in body:
        return False
    try:
        fields = json.loads(body)
    except ValueError:
        return False
    return isinstance(fields, dict) and fields.get("logits") is not None
