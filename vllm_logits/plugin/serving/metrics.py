"""Our series in vLLM's `/metrics`. They lack its `vllm:` prefix, since vLLM resets those."""

import functools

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


def _counter(
    name: str, description: str, label: str, values: tuple[str, ...]
) -> dict[str, Counter]:
    """A series for each value of the label. Each starts at 0, rather than at its first event."""
    counter = Counter(f"vllm_logits_{name}", description, [label])
    return {value: counter.labels(value) for value in values}
