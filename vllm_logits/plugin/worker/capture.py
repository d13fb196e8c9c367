"""Wraps the model runner. While no request wants logits, each wrapper costs one lookup."""

from typing import Any

from vllm_logits.plugin.compat import versions
from vllm_logits.plugin.compat.patching import Original
from vllm_logits.plugin.worker import head_reader, layer_taps, taps, warmup
from vllm_logits.plugin.worker.selection import select
from vllm_logits.plugin.worker.step import Step
from vllm_logits.plugin.worker.worker_state import ensure_state, state_of
from vllm_logits.request.spec import Spec


def add_requests(add: Original, runner: Any, scheduler_output: Any) -> None:
    add(runner, scheduler_output)  # This comes first, as it removes older requests of the same id.
    if runner.is_last_pp_rank:
        for request in scheduler_output.scheduled_new_reqs:
            if (spec := Spec.read(request.sampling_params)) is not None:
                slot = runner.req_states.req_id_to_index[request.req_id]
                ensure_state(runner).add_request(slot, request, spec)


def remove_request(remove: Original, runner: Any, req_id: str) -> bool:
    """vLLM removes finished, aborted and preempted requests through this one method."""
    if (state := state_of(runner)) is not None:
        state.slots.remove(req_id)
    return remove(runner, req_id)


def sample(
    sample: Original, runner: Any, hidden_states: Any, input_batch: Any, *args: Any, **kw: Any
) -> Any:
    """Computes the step's rows. vLLM passes the LM head's input for every token, `[tokens, H]`."""
    if (state := state_of(runner)) is None or not state.slots.by_id:
        return sample(runner, hidden_states, input_batch, *args, **kw)
    warmup.compile_once(runner)
    selected = select(input_batch, state.slots)
    has_states = any((x.options["hidden"] | x.options["layers"]).any() for x in selected)
    weights = head_reader.current_ids(runner) if has_states else None
    tapped = layer_taps.taps_of(runner)
    layers = None if tapped is None else tapped.of_step(hidden_states)
    head = runner.model.compute_logits
    step = Step(state, selected, input_batch, hidden_states, head, weights, layers)
    with taps.tapping(step, *versions.sample_logits_method(runner)):
        result = sample(runner, hidden_states, input_batch, *args, **kw)
    sampler_output, num_sampled, _ = result
    packets = step.finish(sampler_output.sampled_token_ids, num_sampled)
    if packets.packets or packets.failures:
        state.packets = packets
    return result


def sample_tokens(sample_tokens: Original, runner: Any, *args: Any, **kwargs: Any) -> Any:
    """Moves the packets to the step's output, which vLLM may read after the next step has begun."""
    if (tapped := layer_taps.taps_of(runner)) is not None and runner.execute_model_state:
        tapped.outputs = runner.execute_model_state.aux_hidden_states  # vLLM is about to clear it.
    output = sample_tokens(runner, *args, **kwargs)
    if tapped is not None:
        tapped.outputs = None
    if (state := state_of(runner)) is not None and state.packets is not None:
        versions.async_output_in(output)._logits, state.packets = state.packets, None
    return output
