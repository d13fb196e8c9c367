"""Passes a step the logits that vLLM computes anyway: the LM head's, and the sampler's."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from vllm_logits.plugin.compat.patching import Original
from vllm_logits.plugin.worker.step import Step

_step: ContextVar[Step | None] = ContextVar("step", default=None)
_signature = functools.cache(inspect.signature)


@contextlib.contextmanager
def tapping(step: Step, owner: Any, method: str) -> Iterator[None]:
    """Taps `owner.method`, which returns raw logits. Models override it, so we patch the object."""
    instance_method, compute = vars(owner).get(method), getattr(owner, method)

    def tapped(*args: Any, **kwargs: Any) -> torch.Tensor:
        step.on_raw_logits(logits := compute(*args, **kwargs))
        return logits

    vars(owner)[method], token = tapped, _step.set(step)
    try:
        yield
    finally:
        _step.reset(token)
        del vars(owner)[method]
        if instance_method is not None:
            vars(owner)[method] = instance_method


def tap_sampler(sample_random: Original, *args: Any, **kwargs: Any) -> Any:
    """Turns off the fused sampler, on every rank, in a step that has `processed` rows.

    That sampler hides its top-k and top-p mask, and no other kernel breaks ties in the same way.
    """
    if (step := _step.get()) is None or not step.wants_processed:
        return sample_random(*args, **kwargs)
    call = _signature(sample_random).bind(*args, **kwargs)
    call.arguments["use_fused_sampler"] = False
    sampled, logits = sample_random(*call.args, **call.kwargs)
    step.on_processed_logits(logits, sampled.view(-1, 1), torch.ones_like(sampled))
    return sampled, logits


def tap_rejection_sampler(verify: Original, *args: Any, **kwargs: Any) -> Any:
    """With speculative decoding, vLLM calls this for each group of requests that fits a buffer."""
    result = verify(*args, **kwargs)
    if (step := _step.get()) is not None and step.wants_processed:
        step.on_processed_logits(*result)
    return result
