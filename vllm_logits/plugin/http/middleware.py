"""Our ASGI middleware, which gives each POST request a `FieldGuard` and a `ReplyWriter`."""

from collections.abc import Callable
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from vllm_logits.plugin.errors import logger
from vllm_logits.plugin.frontend.admit import unhandled_field
from vllm_logits.plugin.http import own_routes
from vllm_logits.plugin.http.guard import GUARD_KEY, FieldGuard
from vllm_logits.plugin.http.writer import WRITER_KEY, ReplyWriter
from vllm_logits.plugin.serving.metrics import metrics
from vllm_logits.protocol import routes

_ROUTES = {
    routes.TOKENIZE: own_routes.serve_tokenize,
    routes.MODEL: own_routes.serve_model,
    routes.HEAD: own_routes.serve_head,
}


class ReplyMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        metrics()  # This registers our series before the first request.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        guard = scope[GUARD_KEY] = FieldGuard(scope, receive, send)
        writer = scope[WRITER_KEY] = ReplyWriter(guard.send)
        token = unhandled_field.set(guard.has_unhandled_field)
        try:
            await self._app(scope, guard.receive, writer.send)
            await writer.send_own_body(receive)
        except Exception:
            if writer.stalled:
                metrics().refusals["stalled"].inc()
                logger.warning("Dropped a reply with logits: its client stopped reading.")
            # After the guard's 400, a stream still submits its request, and admission then raises.
            elif not guard.refused:
                raise
        finally:
            writer.close()
            guard.dismiss()  # This frees the body, as a task may keep the guard in its context.
            unhandled_field.reset(token)


def extend_app(add_stock: Callable[..., None], args: Any, app: Any, *rest: Any, **kw: Any) -> None:
    """Wraps the function that adds vLLM's and the user's middleware. Ours is added first, and so is
    the innermost layer, which sees each reply whether or not any client goes on to read it.
    """
    app.add_middleware(ReplyMiddleware)
    for path, route in _ROUTES.items():  # vLLM's --api-key guards the paths under /v1.
        app.add_api_route(f"/v1/{path}", route, methods=["POST"])
    add_stock(args, app, *rest, **kw)
