"""The wrappers in a worker. With no request asking, each costs one look-up."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from vllm_logits import kernels
from vllm_logits.params import View
from vllm_logits.plugin.packet import CARRIER, Delivery
from vllm_logits.plugin.spec import Spec
from vllm_logits.plugin.worker import head, taps
from vllm_logits.plugin.worker.product import Scratch
from vllm_logits.plugin.worker.selection import Wants, select
from vllm_logits.plugin.worker.step import Rank, Step
from vllm_logits.views import apply_view, chunk_rows

logger = logging.getLogger("vllm.logits")

_PROFILED_TOP_K = 2048  # too many for the Triton kernels, so that torch's temporaries count
_USUAL_TOP_K = (0, 20, 128)


@dataclass
class _State:
    wanted: dict[str, Wants] = field(default_factory=dict)
    scratch: Scratch = field(default_factory=Scratch)
    delivery: Delivery | None = None  # between `sample` and the end of `sample_tokens`


def _state(runner: Any) -> _State:
    if (state := vars(runner).get("_logits")) is None:
        state = runner._logits = _State()
    return state


def add_requests(add: Callable[..., None], runner: Any, scheduler_output: Any) -> None:
    add(runner, scheduler_output)  # first, since it removes any earlier request of the same id
    if runner.is_last_pp_rank:
        for request in scheduler_output.scheduled_new_reqs:
            if (spec := Spec.read(request.sampling_params)) is not None:
                _state(runner).wanted[request.req_id] = Wants(spec, request)


def remove_request(remove: Callable[..., bool], runner: Any, req_id: str) -> bool:
    """Finished, aborted and preempted requests all leave through here."""
    _state(runner).wanted.pop(req_id, None)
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
    state = _state(runner)
    if not (state.wanted and (groups := select(input_batch, state.wanted))):
        return sample(runner, hidden_states, input_batch, *args, **kwargs)
    head_id = head.current_id(runner) if any(group.view.hidden for group in groups) else None
    step = Step(_rank(runner, head_id), input_batch, groups, state.scratch)
    token = taps.current_step.set(step)
    try:
        result = sample(runner, hidden_states, input_batch, *args, **kwargs)
    finally:
        taps.current_step.reset(token)
    sampler_output, num_sampled, _ = result
    step.finish(hidden_states, sampler_output.sampled_token_ids, num_sampled)
    state.delivery = step.delivery
    return result


def sample_tokens(sample_tokens: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    """The delivery moves to the step's own output, which may be read after the next step began."""
    output = sample_tokens(runner, *args, **kwargs)
    state = _state(runner)
    if state.delivery is not None:
        output._logits, state.delivery = state.delivery, None
    return output


def attach(get_output: Callable[..., Any], pending: Any) -> Any:
    """Once `get_output` returns, our copies have landed. Its result has slots, but this dict."""
    output = get_output(pending)
    if (delivery := vars(pending).pop("_logits", None)) is not None:
        output.prompt_token_id_logprobs_dict[CARRIER] = delivery
    return output


def reserve_workspace(profile: Callable[..., None], runner: Any, hidden_states: Any) -> None:
    """vLLM gives the KV cache whatever this profiling run leaves, so a chunk must show in it."""
    profile(runner, hidden_states)
    if runner.model_config.is_diffusion:
        return
    rank = _rank(runner)
    try:
        with torch.inference_mode():
            # The copy of the sampled rows is held while a chunk of prompt rows is reduced.
            kept = rank.head(hidden_states)
            rows = min(chunk_rows(rank.vocab_size), runner.max_num_tokens)
            chunk = rank.head(hidden_states[:1].repeat_interleave(rows, dim=0))
            top_k, zeros = min(_PROFILED_TOP_K, chunk.shape[1]), kept.new_zeros(rows).long()
            view = View(dense=True, top_k=top_k, sample=1, dtype="float32")
            apply_view(view, chunk, zeros, positions=zeros)
            for top_k in _USUAL_TOP_K:  # on a GPU, this compiles and checks their kernels now
                kernels.reduce(chunk[:1], None, min(top_k, chunk.shape[1]))
    except Exception:  # an engine that nobody asks for logits must still start
        logger.warning("No memory could be set aside for logits.", exc_info=True)


def _rank(runner: Any, head_id: str | None = None) -> Rank:
    from vllm.distributed import get_pcp_group, get_tp_group

    parallel, tensor_ranks = runner.parallel_config, get_tp_group()
    # Under torchrun, as RL trainers use it, every rank runs the whole engine.
    launched = parallel.distributed_executor_backend == "external_launcher"
    return Rank(
        head=runner.model.compute_logits,
        vocab_size=runner.model_config.get_vocab_size(),
        reports=launched or tensor_ranks.rank_in_group == get_pcp_group().rank_in_group == 0,
        head_id=head_id,
        alone=tensor_ranks.world_size == 1,
        mirrored=launched and tensor_ranks.world_size * get_pcp_group().world_size > 1,
    )
