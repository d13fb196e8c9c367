"""What our own routes share. They lie under /v1, so that --api-key guards them."""

from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

import orjson
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from vllm_logits.checks import check_names, refuse

MAX_BYTES = 8 << 20
FORMAT_VERSION = 1  # of the answers about the model and its head


class TooLong(ValueError):
    def __init__(self, size: int) -> None:
        super().__init__(f"The body takes {size:,} bytes, and the limit is {MAX_BYTES:,}.")
        self.size = size


async def read_fields(request: Request, names: Sequence[str]) -> dict[str, Any]:
    body, size = bytearray(), 0
    async for piece in request.stream():  # to its end, or the client would not get the refusal
        if (size := size + len(piece)) <= MAX_BYTES:
            body += piece
    if size > MAX_BYTES:
        raise TooLong(size)
    if not isinstance(fields := orjson.loads(body), dict):
        refuse("The body", "a JSON object", fields)
    check_names(fields, names, "body")
    return fields


def answer(content: dict[str, Any]) -> Response:
    encoded = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(encoded, media_type="application/json")


def refusal(message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> Response:
    """In the form of vLLM's own errors."""
    kind = status.phrase.replace(" ", "") + "Error"
    error = {"message": message, "type": kind, "param": None, "code": status.value}
    return JSONResponse({"error": error}, status)
