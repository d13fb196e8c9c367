"""Finds a `"logits"` field that its route would ignore, whatever the route.

A handler that serves the field says so. If none has by the time that the request reaches the
engine, or that its reply begins, the request is refused.
"""

import json
from http import HTTPStatus

from starlette.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send

from vllm_logits.plugin.admit import ONLY_OUR_ROUTES
from vllm_logits.plugin.http.metrics import metrics


class FieldWatch:
    """Keeps a request's body as its route reads it, until the first time that it is asked."""

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self._scope, self._receive = scope, receive
        self._pieces: list[bytes] = []
        self._is_ignored: bool | None = None

    async def receive(self) -> Message:
        message = await self._receive()
        if self._is_ignored is None:
            self._pieces.append(message.get("body", b""))
        return message

    def forget(self) -> None:
        """A handler has taken the field, or the request is over."""
        self._is_ignored, self._pieces = False, []

    def is_ignored(self) -> bool:
        if self._is_ignored is None:
            self._is_ignored, self._pieces = _has_field(b"".join(self._pieces)), []
        return self._is_ignored

    async def refuse(self, send: Send) -> None:
        metrics().refusals["invalid"].inc()
        error: dict[str, str | int]
        error = {"message": f"logits {ONLY_OUR_ROUTES}", "type": "BadRequestError"}
        error |= {"param": "logits", "code": HTTPStatus.BAD_REQUEST.value}
        response = JSONResponse({"error": error}, HTTPStatus.BAD_REQUEST)
        await response(self._scope, self._receive, send)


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
