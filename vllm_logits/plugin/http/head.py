"""The route by which `Client.head` puts the questions of `head/fetch.py` to the workers.

Each is answered between two of the engine's steps, and they go one at a time. "describe" takes a
checksum of the head where it lies; the others move a few MiB.
"""

import asyncio
from http import HTTPStatus
from typing import Any

import numpy as np
import pybase64
from starlette.requests import Request
from starlette.responses import Response

from vllm_logits.checks import VALUE_DTYPES, is_integer, refuse
from vllm_logits.head import fetch
from vllm_logits.plugin.http import own_routes
from vllm_logits.plugin.http.writer import WRITER_KEY
from vllm_logits.plugin.serving import access
from vllm_logits.plugin.serving.limits import InflightBudget, Refused
from vllm_logits.request.settings import Settings

PATH = "/v1/logits/head"
_REPLY_BYTES = 2 * fetch.BLOCK_BYTES  # with room for base64
_NEEDS_KEY = (
    "A caller on another machine, or behind a proxy, needs an API key for it. Start the server "
    "with --api-key, or fetch the head on its machine, through localhost."
)


class HeadRoute:
    """One server's. Takes `question` and its `arguments`, and gives each rank's answer."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._facts: dict[str, Any] | None = None

    async def serve(self, request: Request) -> Response:
        engine, writer = request.app.state.engine_client, request.scope[WRITER_KEY]
        try:
            fields = await own_routes.read_fields(request, ["question", "arguments"])
            settings = check_offered(engine, None if access.is_trusted(request) else _NEEDS_KEY)
            writer.begin("base64", settings.stall_timeout_seconds)
            writer.cleanup.callback(writer.budget.release, reserve(writer.budget, settings))
            answers = await self.answer(engine, fields)
        except Refused as error:
            return own_routes.refusal(str(error), error.status)
        except ValueError as error:
            return own_routes.refusal(str(error))
        return own_routes.answer({"format_version": own_routes.FORMAT_VERSION} | answers)

    async def answer(self, engine: Any, fields: dict[str, Any]) -> dict[str, Any]:
        async with self._turn:
            answers = await self._ask(engine, fields.get("question"), fields.get("arguments"))
        return {"answers": _as_text(answers)}

    async def _ask(self, engine: Any, question: Any, arguments: Any) -> list[Any]:
        """A worker that raises may leave its engine out of step, so all is checked beforehand."""

        async def check_awake() -> None:
            if await engine.is_sleeping():
                message = "The engine is asleep, and its weights are away. Wake it first."
                raise Refused(message, HTTPStatus.SERVICE_UNAVAILABLE, "busy")

        async def ask(*args: Any) -> list[Any]:
            answers = await engine.collective_rpc("vllm_logits_head", args=args)
            if not (given := [answer for answer in answers if answer is not None]):
                await check_awake()
            return given

        if question not in ("describe", "rows", "apply"):
            refuse("question", "describe, rows or apply", question)
        await check_awake()
        if question == "describe":
            if arguments:
                refuse("arguments", "empty for describe", arguments)
            return await ask(question)
        # The shape and the dtype last as long as the engine.
        self._facts = self._facts or fetch.agreed(await ask("describe"))
        read = _read_rows if question == "rows" else _read_hidden
        return await ask(question, *read(arguments, self._facts))


def reserve(budget: InflightBudget, settings: Settings) -> int:
    """Returns the bytes to release once the answer is out."""
    budget.reserve(size := min(_REPLY_BYTES, settings.max_inflight_bytes), settings)
    return size


def check_offered(engine: Any, callers_fix: str | None) -> Settings:
    """`callers_fix` says what must change before this caller may have the head, if anything."""
    settings = Settings() if engine is None else Settings.of(engine.vllm_config)
    if not settings.serve_head:
        fix = """Start it with --additional-config '{"logits": {"serve_head": true}}'."""
    elif "hidden" not in settings.allowed_views:
        fix = "Add hidden to its allowed_views."
    elif callers_fix is not None:
        fix = callers_fix
    else:
        return settings
    message = f"This server does not give away its model's head. {fix}"
    raise Refused(message, HTTPStatus.FORBIDDEN, "unauthorized")


def _read_rows(arguments: Any, facts: dict[str, Any]) -> list[int]:
    vocab_size, width = facts["shape"]
    most = fetch.rows_per_block(width * VALUE_DTYPES[facts["dtype"]].itemsize)
    is_pair = isinstance(arguments, list) and len(arguments) == 2
    if is_pair and all(map(is_integer, arguments)):
        first, stop = arguments
        if 0 <= first < vocab_size and first < stop <= first + most:
            return [first, stop]
    refuse("arguments", f"[first, stop], at most {most:,} of the {vocab_size:,} rows", arguments)


def _read_hidden(arguments: Any, facts: dict[str, Any]) -> list[Any]:
    shape = 1, fetch.PROBE_ROWS, facts["shape"][1]
    try:
        hidden = np.array(arguments, np.float64)
    except (TypeError, ValueError):
        hidden = np.empty(0)
    if hidden.shape != shape or not np.isfinite(hidden).all():
        refuse("arguments", f"numbers of shape {list(shape)}", arguments)
    return hidden.tolist()


def _as_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_as_text, value))
    return pybase64.b64encode_as_string(value) if isinstance(value, bytes) else value
