"""Adapts the client's requests and replies to NVIDIA Dynamo's front end.

Callers write requests as for `vllm serve`, and get replies of that shape. Dynamo has no field for
logits and none of our routes, so both travel in its `nvext` field, as `protocol/nvext.py` says.
"""

import contextlib
from collections import Counter
from collections.abc import AsyncGenerator
from typing import Any

from vllm_logits.client import errors
from vllm_logits.client.errors import ServerError
from vllm_logits.client.transport import Transport, to_json
from vllm_logits.protocol import nvext, wire
from vllm_logits.protocol.routes import FORMAT_VERSION

_UNKNOWN_TO_DYNAMO = ("logits", "return_token_ids")
_LOST = (
    "Dynamo lost some of this reply's rows: {what}. That happens if a request moves to another "
    'worker, if the front end cuts a worker off, or with "stream": true in the logits of a request '
    "that is not streamed. Send the request again."
)


class DynamoTransport(Transport):
    is_dynamo = True

    async def replies(self, path: str, body: dict[str, Any]) -> AsyncGenerator[Any]:
        body = body | {"model": body.get("model") or await self._default_model()}
        if "logits" not in body:
            yield await self._call_own_route(path.rpartition("/")[2], body)
            return
        reader = Unpacker()
        async with contextlib.aclosing(super().replies(path, _request(body))) as replies:
            async for reply in replies:
                with errors.decoding():
                    reply = wire.decode_json(reader.unpack(reply))
                if not body.get("stream"):
                    reader.finish()  # A reply with lost rows must not reach the caller.
                    _copy_prompt_into_choices(reply, path)
                yield reply
        if body.get("stream"):
            reader.finish()

    async def _call_own_route(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        """Sends the call inside a dummy completion, which the worker answers and does not run."""
        carrier = {"model": body.pop("model"), "prompt": [0, 0], "max_tokens": 1}
        request = _request(carrier | {"logits": body | {"route": route}})
        [reply] = [reply async for reply in super().replies("completions", request)]
        if (answer := take_piece(reply)) is None:
            raise ServerError(nvext.without_plugin("decode", worker_of(reply)))
        return answer | {"format_version": FORMAT_VERSION}

    async def _default_model(self) -> str:
        if self.model is None:
            names = [card["id"] for card in await self.models()]
            if len(names) != 1:
                listed = ", ".join(sorted(names)) or "nothing yet"
                raise ServerError(f"This front end serves {listed}. Name the model.")
            [self.model] = names
        return self.model


def _request(body: dict[str, Any]) -> dict[str, Any]:
    request = {name: value for name, value in body.items() if name not in _UNKNOWN_TO_DYNAMO}
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1 and hasattr(prompt[0], "__len__"):
        [request["prompt"]] = prompt
    logits = body["logits"] | ({"stream": True} if body.get("stream") else {})
    own = body.get("nvext") or {}
    wanted = ["engine_data", "worker_id"]
    if (body.get("n") or 1) == 1:  # Dynamo lists the generated ids only for one choice.
        wanted.append("completion_token_ids")
    request["nvext"] = own | {
        "annotations": [*own.get("annotations", ()), nvext.PREFIX + to_json(logits).decode()],
        "extra_fields": list(dict.fromkeys([*own.get("extra_fields", ()), *wanted])),
    }
    return request


def _copy_prompt_into_choices(reply: dict[str, Any], path: str) -> None:
    if path == "completions" and (rows := reply.pop("prompt_logits", None)) is not None:
        for choice in reply["choices"]:
            choice["prompt_logits"] = rows


class Unpacker:
    """Moves one reply's rows to where `vllm serve` has them, and notices if some were lost.

    Call `unpack` on the whole reply, or on each chunk of a stream, and then `finish`.
    """

    def __init__(self) -> None:
        self._received: Counter[int] = Counter()  # It counts each choice's tokens with rows.
        self._begun: set[int] = set()  # The front end has sent a chunk of these choices.
        self._finished: set[int] = set()  # The worker has sent the last rows of these choices.
        self._tokens_by_ids = self._tokens_by_usage = 0  # The front end's two token counts.
        self._worker: int | None = None

    def unpack(self, reply: dict[str, Any]) -> dict[str, Any]:
        """Returns the parsed `reply` in the shape of vLLM's. Its rows are still encoded."""
        choices = {choice["index"]: choice for choice in reply.get("choices") or ()}
        extension = reply.get("nvext") or {}
        self._begun |= choices.keys()
        self._tokens_by_ids += len(extension.get("completion_token_ids") or ())
        self._tokens_by_usage = (reply.get("usage") or {}).get("completion_tokens") or 0
        self._worker = worker_of(reply) or self._worker
        if (piece := take_piece(reply)) is None:
            return reply
        for own in piece.pop("choices"):
            index, start, reason = own["index"], own.pop("start"), own.pop("finish_reason")
            if start != self._received[index] or index in self._finished:
                what = f"after {self._received[index]} tokens came the rows from {start} on"
                raise ServerError(_LOST.format(what=what))
            self._received[index] += len(own["token_ids"])
            if reason is not None:
                self._finished.add(index)
            choice = choices.setdefault(index, {"finish_reason": None})
            # The front end would report an aborted request as an ordinary stop.
            choice |= own | ({"finish_reason": reason} if reason == "abort" else {})
        return reply | piece | {"choices": list(choices.values())}

    def finish(self) -> None:
        if not self._received:
            raise ServerError(
                nvext.without_plugin("decode", self._worker)
                + " If it has the plugin, the front end cut it off before its last chunk."
            )
        tokens, received = max(self._tokens_by_ids, self._tokens_by_usage), self._received.total()
        if unfinished := self._begun - self._finished:
            raise ServerError(_LOST.format(what=f"choice {min(unfinished)} lacks its last"))
        if tokens > received:
            raise ServerError(_LOST.format(what=f"{received} came for {tokens} tokens"))


def take_piece(reply: dict[str, Any]) -> dict[str, Any] | None:
    """Removes and returns what our plugin has added to a reply or a chunk."""
    piece = ((reply.get("nvext") or {}).get("engine_data") or {}).pop(nvext.KEY, None)
    if piece is not None and (version := piece.pop("format_version")) != nvext.FORMAT_VERSION:
        raise ServerError(f"The worker's format version is {version}. Upgrade vllm-logits here.")
    return piece


def worker_of(reply: dict[str, Any]) -> int | None:
    return ((reply.get("nvext") or {}).get("worker_id") or {}).get("decode_worker_id")
