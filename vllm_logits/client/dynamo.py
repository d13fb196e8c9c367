"""Sends the client's requests through NVIDIA Dynamo's front end.

Callers write them as for `vllm serve`, and get replies of that shape. Our own routes become
questions to a worker, which ride on a request that it does not run.
"""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from vllm_logits.client import errors, served, unpacker
from vllm_logits.client.errors import ServerError
from vllm_logits.client.transport import Transport, to_json
from vllm_logits.protocol import nvext, wire

_NOT_DYNAMOS = ("logits", "return_token_ids")


class DynamoTransport(Transport):
    tokenizes_as_vllm = False

    def __init__(self, model: str | None, *connection: Any) -> None:
        super().__init__(*connection)
        self._model = model

    async def replies(
        self, path: str, body: dict[str, Any], can_halve: bool = False
    ) -> AsyncGenerator[dict[str, Any], None]:
        body = body | {"model": body.get("model") or await self._default_model()}
        if "logits" not in body:
            yield await self._answer(path.rpartition("/")[2], body)
            return
        reader, request = unpacker.Unpacker(), _request(body)
        async with contextlib.aclosing(super().replies(path, request, can_halve)) as replies:
            async for reply in replies:
                with errors.decoding():
                    reply = wire.decode_json(reader.unpack(reply))
                if not body.get("stream"):
                    reader.finish()  # before the caller has the reply
                    _copy_prompt_into_choices(reply, path)
                yield reply
        if body.get("stream"):
            reader.finish()

    async def _answer(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        carrier = {"model": body.pop("model"), "prompt": [0, 0], "max_tokens": 1}
        request = _request(carrier | {"logits": body | {"route": route}})
        [reply] = [reply async for reply in super().replies("completions", request)]
        if (answer := unpacker.take_piece(reply)) is None:
            raise ServerError(nvext.without_plugin("decode", unpacker.worker_of(reply)))
        return answer | {"format_version": served.FORMAT_VERSION}

    async def _default_model(self) -> str:
        if self._model is None:
            names = [card["id"] for card in errors.require_list(await self.get("models"), "data")]
            if len(names) != 1:
                listed = ", ".join(sorted(names)) or "nothing yet"
                raise ServerError(f"This front end serves {listed}. Name the model.")
            [self._model] = names
        return self._model


def _request(body: dict[str, Any]) -> dict[str, Any]:
    request = {name: value for name, value in body.items() if name not in _NOT_DYNAMOS}
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1 and hasattr(prompt[0], "__len__"):
        [request["prompt"]] = prompt
    ask = body["logits"] | ({"stream": True} if body.get("stream") else {})
    own = body.get("nvext") or {}
    wanted = ["engine_data", "worker_id"]
    if (body.get("n") or 1) == 1:  # Dynamo gives its own list of ids only then
        wanted.append("completion_token_ids")
    request["nvext"] = own | {
        "annotations": [*own.get("annotations", ()), nvext.PREFIX + to_json(ask).decode()],
        "extra_fields": list(dict.fromkeys([*own.get("extra_fields", ()), *wanted])),
    }
    return request


def _copy_prompt_into_choices(reply: dict[str, Any], path: str) -> None:
    if path == "completions" and (rows := reply.pop("prompt_logits", None)) is not None:
        for choice in reply["choices"]:
            choice["prompt_logits"] = rows
