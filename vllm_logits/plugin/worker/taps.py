"""Shows a step the logits that vLLM computes anyway: the head's, and those that it draws from."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol

import torch


class Observer(Protocol):
    """Neither method may change the tensors that it is shown."""

    wants_processed: bool

    def see_raw(self, logits: torch.Tensor) -> None:
        """Masks and the sampler will write over these `[rows, V]` logits."""

    def see_processed(
        self, logits: torch.Tensor, token_ids: torch.Tensor, counts: torch.Tensor
    ) -> None:
        """Comes once for each group of the batch's requests, in order.

        Args:
            logits: `[rows, V]`, with a row for each token that may be sampled.
            token_ids: `[requests, most]`, as they were sampled.
            counts: `[requests]`, how many of each request's are valid.
        """


_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)
_signature = functools.cache(inspect.signature)


@contextlib.contextmanager
def watching(observer: Observer, owner: Any, method: str) -> Iterator[None]:
    """`owner.method` gives the raw logits. It is tapped on the object, so overrides count."""
    own, compute = vars(owner).get(method), getattr(owner, method)

    def tapped(*args: Any, **kwargs: Any) -> torch.Tensor:
        observer.see_raw(logits := compute(*args, **kwargs))
        return logits

    vars(owner)[method], token = tapped, _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)
        del vars(owner)[method]
        if own is not None:
            vars(owner)[method] = own


def tap_sampler(sample_random: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A fused sampler, such as FlashInfer's, never shows its top-k and top-p cut, and no other
    kernel treats ties as it does. So a step with `processed` rows does without it, on every rank.
    """
    if (observer := _observer.get()) is None or not observer.wants_processed:
        return sample_random(*args, **kwargs)
    call = _signature(sample_random).bind(*args, **kwargs)
    call.arguments["use_fused_sampler"] = False
    sampled, logits = sample_random(*call.args, **call.kwargs)
    observer.see_processed(logits, sampled.view(-1, 1), torch.ones_like(sampled))
    return sampled, logits


def tap_rejection_sampler(verify: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Under speculation, vLLM calls this once for each group of requests that fits its buffers."""
    result = verify(*args, **kwargs)
    if (observer := _observer.get()) is not None and observer.wants_processed:
        observer.see_processed(*result)
    return result
