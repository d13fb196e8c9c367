"""Posts requests and decodes what comes back, trying again where that can help."""

import asyncio
import contextlib
import random
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

import httpx2
import orjson

from vllm_logits import wire
from vllm_logits.checks import refuse
from vllm_logits.client import errors
from vllm_logits.client.errors import ServerError

_FIRST_DELAY, _LONGEST_DELAY = 0.5, 30.0
_READ_BYTES = 1 << 20
_BROKEN = (httpx2.NetworkError, httpx2.RemoteProtocolError, httpx2.ConnectTimeout)


class Transport:
    """To `vllm serve`.

    Attributes:
        tokenizes_as_vllm: Whether a text prompt gets the tokens that an engine would give it.
    """

    tokenizes_as_vllm = True

    def __init__(
        self,
        base_url: str,
        api_key: str | None,
        timeout: float | None,
        max_retries: int,
        max_concurrency: int,
    ) -> None:
        self._url = api_url(base_url)
        self._max_retries, self._timeout = max_retries, timeout
        self._slots = asyncio.Semaphore(max_concurrency)
        self._successes = 0
        self._http = httpx2.AsyncClient(
            base_url=self._url,
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
            timeout=timeout,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=max_concurrency),
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def get(self, path: str) -> Any:
        [reply] = [reply async for reply in self._request("GET", path, {})]
        return reply

    async def post(self, path: str, body: dict[str, Any], can_halve: bool = False) -> Any:
        [reply] = [reply async for reply in self.replies(path, body, can_halve)]
        return reply

    def replies(
        self, path: str, body: dict[str, Any], can_halve: bool = False
    ) -> AsyncGenerator[dict[str, Any], None]:
        """Yields the decoded reply, or each chunk of a stream.

        A caller that `can_halve` its request gets a 503 at once, since the size may be the cause.
        """
        return self._request("POST", path, body, can_halve)

    async def _request(
        self, method: str, path: str, body: dict[str, Any], can_halve: bool = False
    ) -> AsyncGenerator[dict[str, Any], None]:
        content = to_json(body) if method == "POST" else None
        read = _chunks if body.get("stream") else _whole
        async with self._slots:
            failures, delivered = 0, False
            while True:
                successes, least_delay = self._successes, 0.0
                try:
                    async with self._http.stream(method, path, content=content) as response:
                        if response.is_success:
                            async for reply in read(response, body):
                                delivered = True
                                yield reply
                            self._successes += 1
                            return
                        error = await _error(response, body)
                    with contextlib.suppress(ValueError):  # it may also be a date
                        least_delay = float(response.headers.get("Retry-After", ""))
                    raise error
                except ServerError as refusal:  # which Dynamo sends inside a stream
                    if (error := refusal).status not in ((429,) if can_halve else (429, 503)):
                        raise
                except _BROKEN as cause:
                    is_cut = isinstance(cause, httpx2.RemoteProtocolError)
                    hint = errors.proxy_hint(body) if is_cut else ""
                    message = f"The connection to {self._url} failed: {cause!r}.{hint}"
                    error = errors.Unreachable(message)
                except httpx2.TimeoutException as cause:
                    raise errors.Silent(
                        f"{self._url} was silent for {self._timeout} seconds. Raise timeout, or "
                        "lower max_concurrency."
                    ) from cause
                # A second try of a stream that has begun would repeat, or change, its tokens.
                if delivered or failures == self._max_retries:
                    raise error
                delay = max(least_delay, _FIRST_DELAY * 2**failures) * random.uniform(1, 1.25)
                await asyncio.sleep(min(delay, _LONGEST_DELAY))
                # Waiting behind our own requests, while they get through, is no failure.
                failures += error.status != 429 or self._successes == successes


def to_json(body: dict[str, Any]) -> bytes:
    try:
        return orjson.dumps(body, None, orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)
    except TypeError as cause:
        raise errors.BadRequest(f"The request cannot be sent as JSON: {cause}.", 400) from None


def api_url(base_url: str) -> str:
    if not isinstance(base_url, str) or not base_url.startswith(("http://", "https://")):
        refuse("base_url", "a URL such as http://localhost:8000", base_url)
    return base_url.rstrip("/").removesuffix("/v1") + "/v1/"


async def _whole(response: httpx2.Response, sent: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
    if response.headers.get("Content-Type") != "application/octet-stream":
        text = await response.aread()
        with decoding(sent):
            reply = wire.decode_json(orjson.loads(text))
    else:
        _read_in_large_pieces(response)
        decoder = wire.BinaryDecoder()
        async for piece in response.aiter_bytes():
            with decoding(sent):
                decoder.feed(piece)
        with decoding(sent):
            reply = decoder.finish()
    yield reply


def _read_in_large_pieces(response: httpx2.Response) -> None:
    """httpx reads 64 KiB at a time, and each read costs several times the copying of that."""
    stream = response.extensions.get("network_stream")
    if stream is not None and "read" not in vars(stream):
        read, reference = type(stream).read, weakref.ref(stream)
        stream.read = lambda _, timeout=None: read(reference(), _READ_BYTES, timeout)


async def _chunks(response: httpx2.Response, sent: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
    try:
        # A chunk holds at least one whole row, so the default limit of 1 MiB is too low.
        async for event in httpx2.EventSource(response, max_event_size=None):
            if event.data == "[DONE]":
                return
            with decoding(sent):
                chunk = wire.decode_json(orjson.loads(event.data))
            if "error" in chunk:
                raise errors.from_reply(None, chunk)
            yield chunk
    except httpx2.SSEError as cause:
        raise ServerError(
            f"The server's reply is no stream ({cause}) Check that base_url is a vLLM server."
        ) from cause
    raise httpx2.RemoteProtocolError("the stream ended early")


async def _error(response: httpx2.Response, sent: dict[str, Any]) -> ServerError:
    text = await response.aread()
    try:
        return errors.from_reply(response.status_code, orjson.loads(text), sent)
    except ValueError:
        return errors.from_reply(response.status_code, repr(response.text[:300]), sent)


@contextlib.contextmanager
def decoding(sent: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as cause:
        raise ServerError(
            f"The server's reply cannot be read ({cause!r}). Check that base_url is a vLLM server."
            + errors.proxy_hint(sent)
        ) from cause
