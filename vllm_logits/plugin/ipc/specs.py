"""Carries a request's `Spec` from the front end to an engine core in another process.

A long list of ids is sent once for all the consecutive requests that share it. Each end remembers
the last lists that passed between them. Their connection keeps its order, so the two agree.
"""

import operator
import time
from typing import Any

from vllm_logits.plugin.compat.patching import Original
from vllm_logits.request.spec import STAMP, Spec, extra_args

_MOST_REMEMBERED_BYTES = 16 << 20
# After a longer pause the lists are sent again, since the engine core may have been replaced.
_TRUSTED_SECONDS = 1.0
_LAST = "_logits_last_ids"


def send_spec(send: Original, client: Any, kind: Any, request: Any, *engine: Any) -> Any:
    """Runs in the front end. With data parallelism, `engine` names one of several engine cores."""
    args = extra_args(getattr(request, "sampling_params", None))  # Not every message is a request.
    spec: Spec | None = args.get(STAMP)
    if spec is None:
        return send(client, kind, request, *engine)
    (encoded, lists), sent = spec.encoded, vars(client).setdefault(_LAST, {})
    args[STAMP] = encoded, None if lists and _is_known(lists, sent.get(engine)) else lists
    try:
        result = send(client, kind, request, *engine)  # It encodes the request before it returns.
    finally:
        args[STAMP] = spec
    if lists and _is_remembered(lists):
        sent[engine] = lists, time.monotonic()
    return result


def receive_spec(preprocess: Original, core: Any, request: Any) -> Any:
    """Runs in the engine core, as a request arrives. If it raises, vLLM fails only that request."""
    args = extra_args(request.sampling_params)
    if STAMP in args and not isinstance(args[STAMP], Spec):
        (encoded, lists), received = args[STAMP], vars(core).setdefault(_LAST, {})
        if lists is None:
            lists = received[request.client_index]
        elif lists and _is_remembered(lists):
            received[request.client_index] = lists
        args[STAMP] = Spec.decode(encoded, lists)
    return preprocess(core, request)


def _is_known(lists: dict[str, bytes], last: tuple[dict[str, bytes], float] | None) -> bool:
    """Returns whether these lists were just sent. A call's requests hold the very same objects."""
    if last is None or time.monotonic() - last[1] >= _TRUSTED_SECONDS:
        return False
    return [*lists] == [*last[0]] and all(map(operator.is_, lists.values(), last[0].values()))


def _is_remembered(lists: dict[str, bytes]) -> bool:
    return sum(map(len, lists.values())) <= _MOST_REMEMBERED_BYTES
