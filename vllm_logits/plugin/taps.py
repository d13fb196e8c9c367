"""Copies wanted rows out of the logits that vLLM computes anyway. A tap never changes those.

Masks and the sampler write in place, and a row's target is known only after them. So the rows are
copied here, and their views are applied once vLLM has sampled.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from vllm_logits.compute.device import Workspace
from vllm_logits.compute.warmup import PROCESSED_ROWS_AT_ONCE
from vllm_logits.plugin.batch_rows import BatchRows

# Given our copy of some rows and their indices, applies the limits that a fused sampler left out.
TopKTopP = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Taps:
    """Fills `kept` of each of these passes.

    Attributes:
        saw_raw: With batch-sharded sampling, no rank ever holds all the raw logits.
    """

    def __init__(self, passes: list[BatchRows], workspace: Workspace) -> None:
        self.saw_raw = False
        self._passes, self._workspace = passes, workspace
        self._processed_so_far = 0

    @contextlib.contextmanager
    def watching(self, owner: Any, method: str) -> Iterator[None]:
        """`owner.method` gives the raw logits. It is tapped on the object, so overrides count."""
        own, compute = vars(owner).get(method), getattr(owner, method)
        vars(owner)[method] = functools.partial(self._keep_raw, compute)
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            del vars(owner)[method]
            if own is not None:
                vars(owner)[method] = own

    def keep_processed(self, logits: torch.Tensor, truncate: TopKTopP | None = None) -> None:
        """Takes the sampler's rows in one piece or several, in order."""
        first = self._processed_so_far
        self._processed_so_far += len(logits)

        def copy(number: int, rows: BatchRows) -> torch.Tensor:
            kept, is_new = rows.kept, not isinstance(rows.kept, torch.Tensor)
            if not isinstance(kept, torch.Tensor):
                # vLLM skips its own copy to float32 when no request of the batch needs one.
                kept = logits.new_empty((len(rows.indices), logits.shape[1]), dtype=torch.float32)
            # In blocks, since this comes on top of the sampler's own memory.
            blocks = (x.split(PROCESSED_ROWS_AT_ONCE) for x in (rows.indices - first, kept))
            for places, into in zip(*blocks, strict=True):
                indices = places.clamp(0, len(logits) - 1)
                block = logits.index_select(0, indices).float()
                if truncate is not None:
                    block = truncate(block, indices)
                into.copy_(block if is_new else torch.where(places[:, None] >= 0, block, into))
                del block
            return kept

        self._keep("processed", copy)

    def _keep_raw(self, compute: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        logits, self.saw_raw = compute(*args, **kwargs), True

        def copy(number: int, rows: BatchRows) -> torch.Tensor:
            shape = (len(rows.indices), logits.shape[1])
            out = self._workspace.empty(f"raw {number}", shape, logits.dtype, logits.device)
            return torch.index_select(logits, 0, rows.indices, out=out)

        self._keep("output", copy)
        return logits

    def _keep(self, source: str, copy: Callable[[int, BatchRows], torch.Tensor]) -> None:
        for number, rows in enumerate(each for each in self._passes if each.source == source):
            if not isinstance(rows.kept, Exception):
                try:
                    rows.kept = copy(number, rows)
                except Exception as error:  # which must not reach vLLM's sampler
                    rows.kept = error.with_traceback(None)


_current: ContextVar[Taps | None] = ContextVar("taps", default=None)


def tap_sampler(
    sample_random: Callable[..., Any],
    sampler: Any,
    processed_logits: torch.Tensor,
    expanded_idx_mapping: torch.Tensor,
    idx_mapping_np: Any,
    pos: torch.Tensor,
    top_k: torch.Tensor | None,
    top_p: torch.Tensor | None,
    *flags: bool,
) -> Any:
    """The sampler returns what it drew from, but a fused one leaves out top-k and top-p."""
    use_fused_sampler = flags[-1]
    sampled, logits = sample_random(
        sampler, processed_logits, expanded_idx_mapping, idx_mapping_np, pos, top_k, top_p, *flags
    )

    def truncate(kept: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

        tokens = sampled[rows, None].clamp(0, kept.shape[1] - 1)
        own = kept.gather(1, tokens)
        k, p = (None if limit is None else limit[rows] for limit in (top_k, top_p))
        # The two kernels may round differently at the cut, but the drawn token was inside it.
        return apply_top_k_top_p(kept, k, p).scatter_(1, tokens, own)

    if (taps := _current.get()) is not None:
        taps.keep_processed(logits, truncate if use_fused_sampler else None)
    return sampled, logits


def tap_rejection_sampler(verify: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Under speculation, vLLM calls this once for each group of requests that fits its buffers."""
    result = verify(*args, **kwargs)
    if (taps := _current.get()) is not None:
        taps.keep_processed(result[0])
    return result
