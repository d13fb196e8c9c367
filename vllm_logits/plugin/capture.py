"""A worker's step: selects rows, lets vLLM sample, and runs the chunk loop over them.

With no request asking, each wrapper costs one look-up. A step waits for the device only to checksum
a changed head, or when its results fill the ring of `compute/staging.py`. Its work is queued on the
main stream before a drafter or a CUDA graph reuses the hidden states.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

from vllm_logits.compute import chunks, plan
from vllm_logits.compute.projection import Projection
from vllm_logits.plugin import head_reader, versions
from vllm_logits.plugin.batch_rows import BatchRows
from vllm_logits.plugin.carrier import Packet, StepPackets
from vllm_logits.plugin.selection import AskingRequest, select
from vllm_logits.plugin.taps import Taps
from vllm_logits.plugin.worker_state import WorkerState, made_state, state_of
from vllm_logits.request.spec import Spec

logger = logging.getLogger("vllm.logits")


def add_requests(add: Callable[..., None], runner: Any, scheduler_output: Any) -> None:
    add(runner, scheduler_output)  # first, since it removes any earlier request of the same id
    if runner.is_last_pp_rank:
        for request in scheduler_output.scheduled_new_reqs:
            if (spec := Spec.read(request.sampling_params)) is not None:
                made_state(runner).requests[request.req_id] = AskingRequest(spec, request)


def remove_request(remove: Callable[..., bool], runner: Any, req_id: str) -> bool:
    """Finished, aborted and preempted requests all leave through here."""
    if (state := state_of(runner)) is not None:
        state.requests.pop(req_id, None)
    return remove(runner, req_id)


def sample(
    sample: Callable[..., Any],
    runner: Any,
    hidden_states: torch.Tensor,
    input_batch: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`hidden_states` has the head's input for every token of the step."""
    if (state := state_of(runner)) is None or not state.requests:
        return sample(runner, hidden_states, input_batch, *args, **kwargs)
    if state.trouble is not None:
        _refuse_all(state, input_batch)
        return sample(runner, hidden_states, input_batch, *args, **kwargs)
    passes = [
        BatchRows(source, segments, input_batch, hidden_states)
        for source, selected in select(input_batch, state.requests).items()
        for segments in plan.passes(selected)
    ]
    wants_hidden = any(each.view.wanted.hidden for rows in passes for each in rows.segments)
    head_id = head_reader.current_id(runner) if wants_hidden else None

    tapped = [rows for rows in passes if state.is_output_rank and plan.needs_head(rows.segments)]
    taps = Taps(tapped, state.workspace)
    with taps.watching(*versions.sample_logits_method(runner)):
        result = sample(runner, hidden_states, input_batch, *args, **kwargs)
    sampler_output, num_sampled, _ = result

    vocab_size, packets = runner.model_config.get_vocab_size(), StepPackets()
    project = Projection(runner.model.compute_logits, vocab_size, state.workspace)
    for rows in passes:
        rows.sampled = sampler_output.sampled_token_ids, num_sampled
        if rows.source == "prompt" or (rows.source == "output" and not taps.saw_raw):
            rows.project, rows.is_collective = project, state.is_tensor_parallel
        if state.is_output_rank:
            _compute(rows, state, head_id, packets)
        else:
            chunks.join_head_calls(rows.segments, rows)
        rows.kept = None
    if (staging := state.workspace.staging) is not None:
        packets.land = functools.partial(staging.land, staging.sent)
    if packets.packets or packets.failures:
        state.packets = packets
    return result


def _compute(rows: BatchRows, state: WorkerState, head_id: str | None, into: StepPackets) -> None:
    def fail(index: int, error: Exception) -> None:
        """An exception that left the worker would kill the engine, and every request in it."""
        if state.is_mirrored:  # ending a request on this rank alone would hang the others
            raise error
        segment = rows.segments[index]
        part = rows.source if segment.is_generated else "prompt"
        if not into.failures:
            logger.error("Computing %s logits failed.", part, exc_info=error)
        cause = f"computing its {part} rows raised {type(error).__name__}: {error}"
        into.failures[segment.request.id] = cause

    if (results := chunks.compute(rows.segments, rows, state.workspace, fail)) is not None:
        into.packets.append(Packet.of(results, rows.segments, head_id))


def sample_tokens(sample_tokens: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    """The packets move to the step's own output, which may be read after the next step began."""
    output = sample_tokens(runner, *args, **kwargs)
    if (state := state_of(runner)) is not None and state.packets is not None:
        versions.async_output_in(output)._logits, state.packets = state.packets, None
    return output


def _refuse_all(state: WorkerState, batch: Any) -> None:
    asking = state.requests.keys() & batch.req_ids
    state.packets = StepPackets(failures=dict.fromkeys(asking, str(state.trouble)))
