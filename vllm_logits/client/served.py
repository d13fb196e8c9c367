"""Asks a server about its model, on our own routes."""

import asyncio
import threading
from typing import Any

import pybase64

from vllm_logits.client import errors
from vllm_logits.client.errors import ServerError
from vllm_logits.client.transport import Transport
from vllm_logits.head.head import Head, fetched

FORMAT_VERSION = 1  # of the replies that this client reads


async def ask(transport: Transport, route: str, body: dict[str, Any]) -> dict[str, Any]:
    try:
        reply = await transport.post(f"logits/{route}", body)
    except ServerError as error:
        if not errors.lacks_route(error):
            raise
        raise ServerError(errors.OLD_SERVER.format(route=route), error.status) from None
    if not isinstance(reply, dict) or reply.get("format_version") != FORMAT_VERSION:
        raise ServerError(
            f"This client cannot read the reply from /v1/logits/{route}. Check that base_url is a "
            "vLLM, and install the server's release of vllm-logits here."
        )
    return reply


async def head(transport: Transport, holder: Any) -> Head:
    """The head is put together and checked on a thread, so that other calls go on."""
    loop, abandoned = asyncio.get_running_loop(), threading.Event()

    def ask_workers(question: str, *arguments: Any) -> list[Any]:
        if abandoned.is_set():
            raise asyncio.CancelledError
        asking = ask(transport, "head", {"question": question, "arguments": arguments})
        reply = asyncio.run_coroutine_threadsafe(asking, loop).result()
        with errors.decoding():
            return _as_bytes(errors.require_list(reply, "answers"))

    try:
        return await asyncio.to_thread(fetched, ask_workers, holder)
    finally:
        abandoned.set()


def find_model(cards: list[dict[str, Any]], name: str) -> dict[str, Any]:
    """The served model or adapter that has this name, or else the one that was loaded from it."""
    for key in ("id", "root"):
        for card in cards:
            if card.get(key) == name:
                return card
    served = ", ".join(str(card.get("root") or card["id"]) for card in cards)
    raise ValueError(f"The server runs {served}, not {name}. Give that as the model.")


def _as_bytes(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_bytes, value))
    return pybase64.b64decode(value, validate=True) if isinstance(value, str) else value
