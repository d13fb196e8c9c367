"""Our series in `/metrics`. Their names avoid the prefix `vllm:`, since vLLM resets such series."""

import functools
from collections.abc import Sequence

from prometheus_client import Counter, Gauge

from vllm_logits.request.options import ENCODINGS, PARTS

_REASONS = ("invalid", "too_large", "busy", "unauthorized", "stalled")


class Metrics:
    def __init__(self) -> None:
        self.rows = _counter("rows", "Rows of logits computed for replies.", "part", PARTS)
        self.bytes = _counter("bytes", "Bytes of replies with logits.", "encoding", ENCODINGS)
        self.refusals = _counter("refusals", "Logits requests turned away.", "reason", _REASONS)
        self.inflight = Gauge(
            "vllm_logits_inflight_bytes",
            "Bytes reserved for results in flight.",
            multiprocess_mode="livesum",
        )


@functools.cache
def metrics() -> Metrics:
    return Metrics()


def _counter(name: str, text: str, label: str, values: Sequence[str]) -> dict[str, Counter]:
    """Returns a series for each value of the label. Each is exported as 0 until its first event."""
    counter = Counter(f"vllm_logits_{name}", text, [label])
    return {value: counter.labels(value) for value in values}
