"""The wrappers around a worker's step. With no request asking, each costs one look-up."""

from collections.abc import Callable
from typing import Any

import torch

from vllm_logits.plugin.compat import versions
from vllm_logits.plugin.worker import head_reader, taps, warmup
from vllm_logits.plugin.worker.selection import AskingRequest, select
from vllm_logits.plugin.worker.step import Step
from vllm_logits.plugin.worker.worker_state import made_state, state_of
from vllm_logits.request.spec import Spec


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
    warmup.once(runner)
    selected = select(input_batch, state.requests)
    wants_hidden = any(each.view.wanted.hidden for own in selected.values() for each in own)
    head_id = head_reader.current_id(runner) if wants_hidden else None
    step = Step(state, selected, input_batch, hidden_states, runner.model.compute_logits, head_id)
    with taps.watching(step, *versions.sample_logits_method(runner)):
        result = sample(runner, hidden_states, input_batch, *args, **kwargs)
    sampler_output, num_sampled, _ = result
    packets = step.finish(sampler_output.sampled_token_ids, num_sampled)
    if packets.packets or packets.failures:
        state.packets = packets
    return result


def sample_tokens(sample_tokens: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    """The packets move to the step's own output, which may be read after the next step began."""
    output = sample_tokens(runner, *args, **kwargs)
    if (state := state_of(runner)) is not None and state.packets is not None:
        versions.async_output_in(output)._logits, state.packets = state.packets, None
    return output
