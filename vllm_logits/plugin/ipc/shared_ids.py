"""Sends a long list of ids to an engine core once, for all the consecutive requests that share it.

The front end and the engine core each remember the last such lists that passed between them.
Their connection keeps the order of requests, so both ends always remember the same ones.
"""

import copy
import operator
from typing import Any

from vllm_logits.plugin.compat.patching import Original
from vllm_logits.request.spec import STAMP, extra_args

# Shorter lists cost less to send than to leave out. Longer ones are too large to keep.
_REMEMBERED_BYTES = range(4 << 10, 16 << 20)
_LAST = "_logits_last_ids"


def leave_out(send: Original, client: Any, kind: Any, request: Any, *engine: Any) -> Any:
    """Runs in the front end. With data parallelism, `engine` names one of several engine cores."""
    params = getattr(request, "sampling_params", None)  # Other messages take this way too.
    encoded, lists = extra_args(params).get(STAMP, (None, ()))
    if not _is_remembered(lists):
        return send(client, kind, request, *engine)
    sent = vars(client).setdefault(_LAST, {})
    # One call checks a shared list once, so its requests hold the very same bytes object.
    if len(last := sent.get(engine, ())) == len(lists) and all(map(operator.is_, last, lists)):
        request = copy.copy(request)
        request.sampling_params = copy.copy(params)
        request.sampling_params.extra_args = {**extra_args(params), STAMP: (encoded, None)}
    result = send(client, kind, request, *engine)
    sent[engine] = lists
    return result


def put_back(preprocess: Original, core: Any, request: Any) -> Any:
    """Runs in the engine core, as a request arrives. vLLM fails only that request if it raises."""
    args = extra_args(request.sampling_params)
    encoded, lists = args.get(STAMP, (None, ()))
    if lists is None:
        args[STAMP] = encoded, vars(core)[_LAST][request.client_index]
    elif _is_remembered(lists):
        vars(core).setdefault(_LAST, {})[request.client_index] = lists
    return preprocess(core, request)


def _is_remembered(lists: list[bytes]) -> bool:
    return sum(map(len, lists)) in _REMEMBERED_BYTES
