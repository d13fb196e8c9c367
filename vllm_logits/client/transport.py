"""Sends HTTP requests to `vllm serve`, with backoff, and decodes the replies."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass
from typing import Any

import httpx2
import orjson

from vllm_logits.checks import is_integer
from vllm_logits.client import errors
from vllm_logits.client.address import Address, without_login
from vllm_logits.client.errors import ServerError, decoding
from vllm_logits.client.retries import Backoff
from vllm_logits.protocol import wire
from vllm_logits.protocol.errors import Code

# httpcore2 lets some TLS errors through unwrapped, as an `OSError`.
_FAILURES = (httpx2.HTTPError, httpx2.StreamError, OSError)


@dataclass
class Transport:
    """The connection to `vllm serve`, and the client's settings, which `AsyncClient` describes."""

    _address: Address
    model: str | None
    encoding: str
    _timeout: float | None
    _max_retries: int
    max_concurrency: int
    max_prompts: int

    is_dynamo = False

    def __post_init__(self) -> None:
        self._slots, self._successes = asyncio.Semaphore(self.max_concurrency), 0
        self._http = _connect(self._address, self._timeout, self.max_concurrency)

    async def close(self) -> None:
        await self._http.aclose()

    async def models(self) -> list[dict[str, Any]]:
        [reply] = [reply async for reply in self._request("GET", "models", {})]
        return errors.require_list(reply, "data")

    async def post(self, path: str, body: dict[str, Any]) -> Any:
        [reply] = [reply async for reply in self.replies(path, body)]
        return reply

    def replies(self, path: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any]]:
        """Yields the decoded reply, or each chunk of a stream."""
        return self._request("POST", path, body)

    async def _request(
        self, method: str, path: str, body: dict[str, Any]
    ) -> AsyncGenerator[dict[str, Any]]:
        prompts = body.get("prompt")
        can_halve = isinstance(prompts, list) and len(prompts) > 1 and not is_integer(prompts[0])
        content = to_json(body) if method == "POST" else None
        read = _chunks if body.get("stream") else _whole
        async with self._slots:
            backoff, delivered = Backoff(self._max_retries, can_halve), False
            while True:
                successes, retry_after, response = self._successes, 0.0, None
                try:
                    async with self._http.stream(method, path, content=content) as response:
                        if response.is_success:
                            async for reply in read(response, body):
                                delivered = True
                                yield reply
                            self._successes += 1
                            return
                        error = await self._refusal(response, body)
                    with contextlib.suppress(ValueError):  # The header may also hold a date.
                        retry_after = float(response.headers.get("Retry-After", ""))
                except ServerError as refusal:  # Dynamo sends its refusals inside a stream.
                    error = refusal
                except _FAILURES as cause:
                    error = self._failure(cause, response, body)
                # A second try of a stream that has begun would repeat, or change, its tokens.
                if delivered or not backoff.allows(error):
                    # The message has the cause. A chained exception would escape the redaction.
                    error.args, error.__context__ = (self._address.redact(str(error)),), None
                    raise error from None
                await backoff.pause(retry_after)
                backoff.count(error, others_succeeded=self._successes > successes)

    async def _refusal(self, response: httpx2.Response, sent: dict[str, Any]) -> ServerError:
        """Returns the error for a reply whose status is no success."""
        status = response.status_code
        if response.has_redirect_location:
            return ServerError(
                f"The server answered {status}: it redirects to "
                f"{without_login(response.headers['Location'])}. The client follows no redirect, "
                "so give the address of the API itself as base_url.",
                status,
            )
        try:
            await response.aread()
        except httpx2.DecodingError as cause:
            return errors.from_reply(status, errors.DAMAGED.format(cause=cause))
        text = self._address.redact(response.text)  # Cutting it first could split a secret.
        try:
            return errors.from_reply(status, orjson.loads(text), sent)
        except ValueError:
            return errors.from_reply(status, repr(text[:300]), sent)

    def _failure(
        self, cause: Exception, response: httpx2.Response | None, sent: dict[str, Any]
    ) -> ServerError:
        """Returns the error for an exception of httpx2's. `response` is None if none had begun."""
        if isinstance(cause, httpx2.DecodingError):
            return ServerError(errors.DAMAGED.format(cause=cause))
        if isinstance(cause, httpx2.ReadTimeout | httpx2.WriteTimeout):
            return ServerError(
                f"{self._address} was silent for {self._timeout} seconds. Raise timeout, or lower "
                "max_concurrency.",
                code=Code.TIMED_OUT,
            )
        # A proxy that fails to parse a binary reply may have sent its 200 already, and hang up.
        is_cut = isinstance(cause, httpx2.RemoteProtocolError) and response is not None
        hint = errors.proxy_hint(sent) if is_cut else ""
        message = f"The connection to {self._address} failed: {cause!r}.{hint}"
        return ServerError(message, code=Code.UNREACHABLE)


def _connect(address: Address, timeout: float | None, kept_open: int) -> httpx2.AsyncClient:
    with contextlib.suppress(httpx2.InvalidURL):  # Its message may hold a proxy's password.
        return httpx2.AsyncClient(
            base_url=address.url,
            headers={"Content-Type": "application/json"} | address.headers,
            timeout=timeout,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=kept_open),
        )
    raise ValueError(
        "HTTP_PROXY, HTTPS_PROXY, ALL_PROXY or NO_PROXY holds a malformed address. Correct it, or "
        "unset it."
    )


def to_json(body: dict[str, Any]) -> bytes:
    try:
        return orjson.dumps(body, None, orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)
    except TypeError as cause:
        raise errors.BadRequest(f"The request cannot be sent as JSON: {cause}.", 400) from None


async def _whole(response: httpx2.Response, sent: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
    if response.headers.get("Content-Type") != "application/octet-stream":
        text = await response.aread()
        # A proxy may pass a binary reply on as JSON. Its header begins after 8 bytes of length.
        with decoding(errors.proxy_hint(sent) if text[8:9] == b"{" else ""):
            reply = wire.decode_json(orjson.loads(text))
    else:
        decoder = wire.BinaryDecoder()
        with decoding():
            async for piece in response.aiter_bytes():
                decoder.feed(piece)
            reply = decoder.finish()
    yield reply


async def _chunks(response: httpx2.Response, sent: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
    try:
        # A chunk holds at least one whole row, so the default limit of 1 MiB is too low.
        async for event in httpx2.EventSource(response, max_event_size=None):
            if event.data == "[DONE]":
                return
            with decoding():
                chunk = wire.decode_json(orjson.loads(event.data))
                if "error" in chunk:
                    raise errors.from_reply(None, chunk)
            yield chunk
    except httpx2.SSEError as cause:
        raise ServerError(
            f"The server's reply is no stream ({cause}) Check that base_url is a vLLM server."
        ) from cause
    raise httpx2.RemoteProtocolError("the stream ended early")
