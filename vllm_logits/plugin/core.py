"""In the engine's core: keeps wanted rows out of the prefix cache's reach, and forwards packets."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from vllm_logits.plugin import mailbox
from vllm_logits.plugin.packet import CARRIER, Bytes, Delivery, Span
from vllm_logits.plugin.spec import PROMPT_PARTS, Spec


def limit_cache_hit(get_limit: Callable[..., int | None], request: Any) -> int | None:
    """A cached position is never computed, so it would have no row."""
    limit = get_limit(request)
    if (spec := Spec.read(request.sampling_params)) is None:
        return limit
    starts = [view.start for part, view in spec.views.items() if part in PROMPT_PARTS]
    return min(starts if limit is None else [limit, *starts], default=None)


def forward(
    update: Callable[..., Any], scheduler: Any, scheduler_output: Any, model_runner_output: Any
) -> Any:
    """Sends each packet as an output of its own, ahead of the tokens that it belongs to.

    Stock outputs could not carry them: there is none for an unfinished prefill.
    """
    delivery: Delivery | None = model_runner_output.prompt_token_id_logprobs_dict.pop(CARRIER, None)
    if delivery is None:
        return update(scheduler, scheduler_output, model_runner_output)
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs

    # Read before the update, which forgets the requests that finish.
    requests = {
        request_id: request
        for request_id in model_runner_output.req_ids
        if (request := scheduler.requests.get(request_id)) is not None
    }
    outputs = update(scheduler, scheduler_output, model_runner_output)
    kept = {o.request_id: len(o.new_token_ids) for each in outputs.values() for o in each.outputs}

    def carry(front: int, header: dict[str, Any], buffer: Any = None) -> None:
        carrier = EngineCoreOutput(CARRIER, [], routed_experts=buffer, kv_transfer_params=header)
        outputs.setdefault(front, EngineCoreOutputs()).outputs.insert(0, carrier)

    for packet in delivery.packets:
        by_front = _delivered(packet.spans, requests, kept)
        for front, spans in by_front.items():
            header = dataclasses.replace(packet, spans=spans).header()
            try:
                ticket = _post(packet.buffer, requests[spans[0].request_id], len(by_front) == 1)
            except OSError as error:
                cause = f"the host had no memory to pass its rows on ({error})"
                delivery.failures |= {span.request_id: cause for span in spans}
                continue
            if ticket is not None:
                carry(front, header | {"ticket": ticket})
                continue
            # A read-only buffer is a view of an executor's channel, which is about to be reused.
            if not packet.buffer.flags.writeable:
                packet.buffer = packet.buffer.copy()
            carry(front, header, packet.buffer)
    for request_id, cause in delivery.failures.items():
        if request_id in requests:
            carry(requests[request_id].client_index, {"request_id": request_id, "cause": cause})
    return outputs


def _post(buffer: Bytes, request: Any, consume: bool) -> str | None:
    if len(buffer) < mailbox.MIN_BYTES:
        return None
    spec = Spec.read(request.sampling_params)
    return mailbox.post(spec.mailbox, buffer, consume) if spec and spec.mailbox else None


def _delivered(
    spans: list[Span], requests: dict[str, Any], kept: dict[str, int]
) -> dict[int, list[Span]]:
    """Generated rows follow the tokens that the scheduler kept: no draft or step past the end."""
    by_front = defaultdict(list)
    for span in spans:
        if span.position is None and (count := kept.get(span.request_id, 0)) < span.count:
            span = span._replace(count=count)
        if span.count and span.request_id in requests:
            by_front[requests[span.request_id].client_index].append(span)
    return by_front
