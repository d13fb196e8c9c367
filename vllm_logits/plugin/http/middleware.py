"""The innermost ASGI layer: it sees each reply leave, whether or not anyone reads it."""

import logging
from collections.abc import Callable
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from vllm_logits.plugin.frontend.admit import unclaimed_field
from vllm_logits.plugin.http import head, model, tokenize
from vllm_logits.plugin.http.field import FIELD_KEY, FieldWatch
from vllm_logits.plugin.http.writer import WRITER_KEY, ReplyWriter
from vllm_logits.plugin.serving.limits import InflightBudget
from vllm_logits.plugin.serving.metrics import metrics

logger = logging.getLogger("vllm.logits")


class ReplyMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app, self._budget = app, InflightBudget()
        metrics()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        field = scope[FIELD_KEY] = FieldWatch(scope, receive, send)
        writer = scope[WRITER_KEY] = ReplyWriter(self._budget, field.send)
        token = unclaimed_field.set(field.is_unclaimed)
        try:
            await self._app(scope, field.receive, writer.send)
            await writer.send_own_body(receive)
        except Exception:
            # A refused stream still submits its request, and raises. Its 400 has gone out.
            if not (writer.stalled or field.refused):
                raise
            if writer.stalled:
                metrics().refusals["stalled"].inc()
                logger.warning("Dropped a reply with logits: its client stopped reading.")
        finally:
            writer.close()
            field.claim()  # frees the body: a task that the request started may keep its context
            unclaimed_field.reset(token)


def extend_app(add_stock: Callable[..., None], args: Any, app: Any, *rest: Any, **kw: Any) -> None:
    """Added before vLLM's and the user's layers, our middleware lies inside them all."""
    app.add_middleware(ReplyMiddleware)
    app.add_api_route(tokenize.PATH, tokenize.serve, methods=["POST"])
    app.add_api_route(model.PATH, model.serve, methods=["POST"])
    app.add_api_route(head.PATH, head.HeadRoute().serve, methods=["POST"])
    add_stock(args, app, *rest, **kw)
