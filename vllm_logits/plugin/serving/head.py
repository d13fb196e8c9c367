"""Gives the LM head to `Client.head`, by passing the calls of `head/fetch.py` on to the workers.

A call has a `question` and its `arguments`. "describe" takes a checksum of the head in place.
"rows" returns a block of its weights, and "apply" returns its logits for given hidden states. Those
two move a few MiB. Calls run one at a time, each between two of the engine's steps.
"""

import asyncio
import contextlib
from http import HTTPStatus
from typing import Any

import msgspec
import numpy as np

from vllm_logits.checks import VALUE_DTYPES, is_integer, refuse
from vllm_logits.head import fetch
from vllm_logits.plugin.serving.limits import BUDGET, Refused
from vllm_logits.protocol.worker_rpc import HEAD_METHOD
from vllm_logits.request.settings import Settings

FIELDS = ("question", "arguments")
_REPLY_BYTES = 2 * fetch.BLOCK_BYTES  # This leaves room for base64.
_LOCK = asyncio.Lock()


def check_offered(engine: Any, untrusted_advice: str | None) -> Settings:
    """Returns the engine's settings, or refuses with a 403 if the caller may not have the head.
    `untrusted_advice` tells an untrusted caller what to change, and is None for a trusted one.
    """
    settings = Settings() if engine is None else Settings.of(engine.vllm_config)
    if not settings.serve_head:
        advice = """Start it with --additional-config '{"logits": {"serve_head": true}}'."""
    elif not {"hidden", "layers"} & set(settings.allowed_views):
        advice = "Add hidden to its allowed_views."
    elif untrusted_advice is not None:
        advice = untrusted_advice
    else:
        return settings
    message = f"This server does not give away its model's head. {advice}"
    raise Refused(message, HTTPStatus.FORBIDDEN, "unauthorized")


async def answer(
    engine: Any, fields: dict[str, Any], settings: Settings, cleanup: contextlib.ExitStack
) -> dict[str, Any]:
    """Returns each rank's answer to one call, and reserves memory for it until `cleanup` closes."""
    BUDGET.reserve(min(_REPLY_BYTES, settings.max_inflight_bytes), settings, cleanup)
    question, arguments = fields.get("question"), fields.get("arguments")
    # An exception in a worker may put it out of step with its engine, so all is validated here.
    if question not in ("describe", "rows", "apply"):
        refuse("question", "describe, rows or apply", question)
    async with _LOCK:
        await _check_awake(engine)
        if question != "describe":
            if not hasattr(engine, "_logits_head_facts"):  # The shape and dtype never change.
                answers = await _call_workers(engine, "describe")
                engine._logits_head_facts = fetch.head_description(answers)
            read = _read_rows if question == "rows" else _read_hidden
            arguments = read(arguments, engine._logits_head_facts)
        elif arguments:
            refuse("arguments", "empty for describe", arguments)
        answers = await _call_workers(engine, question, *arguments or ())
    return {"answers": msgspec.to_builtins(answers)}  # This turns bytes into base64.


async def _call_workers(engine: Any, *args: Any) -> list[Any]:
    """Returns the answers of the ranks that hold a part of the head."""
    answers = await engine.collective_rpc(HEAD_METHOD, args=args)
    if not (given := [each for each in answers if each is not None]):
        await _check_awake(engine)
    return given


async def _check_awake(engine: Any) -> None:
    if await engine.is_sleeping():
        message = "The engine is asleep, and its weights are away. Wake it first."
        raise Refused(message, HTTPStatus.SERVICE_UNAVAILABLE, "busy")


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
