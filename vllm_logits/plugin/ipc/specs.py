"""Carries a request's `Spec` from the front end to an engine core in another process.

A long list of ids is sent once for all the consecutive requests that share it. Each end remembers
the last lists that passed between them. Their connection keeps its order, so the two always agree.
"""

import operator
from typing import Any

from vllm_logits.plugin.compat.patching import Original
from vllm_logits.request.spec import STAMP, Spec, extra_args

_MOST_REMEMBERED_BYTES = 16 << 20
_LAST = "_logits_last_ids"


def send_spec(send: Original, client: Any, kind: Any, request: Any, *engine: Any) -> Any:
    """Runs in the front end. With data parallelism, `engine` names one of several engine cores."""
    args = extra_args(getattr(request, "sampling_params", None))  # Not every message is a request.
    spec: Spec | None = args.get(STAMP)
    if spec is None:
        return send(client, kind, request, *engine)
    (encoded, lists), sent = spec.encoded, vars(client).setdefault(_LAST, {})
    args[STAMP] = encoded, None if lists and _are_same(lists, sent.get(engine, {})) else lists
    try:
        result = send(client, kind, request, *engine)  # It encodes the request before it returns.
    finally:
        args[STAMP] = spec
    if lists and _is_remembered(lists):
        sent[engine] = lists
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


def _are_same(lists: dict[str, bytes], others: dict[str, bytes]) -> bool:
    """A call checks its shared list once, so all its requests hold the very same bytes object."""
    return [*lists] == [*others] and all(map(operator.is_, lists.values(), others.values()))


def _is_remembered(lists: dict[str, bytes]) -> bool:
    return sum(map(len, lists.values())) <= _MOST_REMEMBERED_BYTES
