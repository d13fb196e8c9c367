"""Reads a reply from Dynamo: moves its rows to where `vllm serve` has them, and finds lost ones."""

from collections import Counter
from typing import Any

from vllm_logits.client.errors import ServerError
from vllm_logits.protocol import nvext

_LOST = (
    "Dynamo lost some of this reply's rows: {what}. That happens if a request moves to another "
    'worker, if the front end cuts a worker off, or with "stream": true in the ask of a request '
    "that is not streamed. Send the request again."
)


class Unpacker:
    """For one reply: its only message, or each chunk in turn, and then `finish`."""

    def __init__(self) -> None:
        self._received: Counter[int] = Counter()  # tokens that came with our pieces, by choice
        self._begun: set[int] = set()  # the choices that the front end has named
        self._finished: set[int] = set()  # those whose last piece has come
        self._tokens_by_ids = self._tokens_by_usage = 0  # by the front end's own count
        self._worker: int | None = None

    def unpack(self, reply: dict[str, Any]) -> dict[str, Any]:
        """Takes our piece out of the parsed `reply`, whose rows stay encoded."""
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
    piece = ((reply.get("nvext") or {}).get("engine_data") or {}).pop(nvext.KEY, None)
    if piece is not None and (version := piece.pop("format_version")) != nvext.FORMAT_VERSION:
        raise ServerError(f"The worker's format version is {version}. Upgrade vllm-logits here.")
    return piece


def worker_of(reply: dict[str, Any]) -> int | None:
    return ((reply.get("nvext") or {}).get("worker_id") or {}).get("decode_worker_id")
