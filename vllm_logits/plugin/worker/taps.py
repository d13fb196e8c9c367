"""Where a step sees the logits that vLLM computes anyway. A tap never changes them."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from vllm_logits.plugin.worker.step import Step

current_step: ContextVar[Step | None] = ContextVar("current_step", default=None)


def raw(compute: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    """`sample` gets its logits here, before any mask. Taking them spares a second head product."""
    logits = compute(*args, **kwargs)
    if (step := current_step.get()) is not None:
        step.keep_raw(logits)
    return logits


def drawn(
    sample_random: Callable[..., Any],
    sampler: Any,
    processed_logits: torch.Tensor,
    expanded_idx_mapping: torch.Tensor,
    idx_mapping_np: Any,
    pos: torch.Tensor,
    top_k: torch.Tensor | None,
    top_p: torch.Tensor | None,
    has_topp_only_rows: bool,
    use_fused_sampler: bool,
) -> Any:
    """This returns what it drew from, except that a fused sampler leaves out top-k and top-p."""
    sampled, logits = sample_random(
        sampler,
        processed_logits,
        expanded_idx_mapping,
        idx_mapping_np,
        pos,
        top_k,
        top_p,
        has_topp_only_rows,
        use_fused_sampler,
    )

    def truncate(kept: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

        tokens = sampled[rows, None].clamp(0, kept.shape[1] - 1)
        own = kept.gather(1, tokens)
        k, p = (None if limit is None else limit[rows] for limit in (top_k, top_p))
        # The two kernels may round differently at the cut, but the drawn token was inside it.
        return apply_top_k_top_p(kept, k, p).scatter_(1, tokens, own)

    if (step := current_step.get()) is not None:
        step.keep_processed(logits, truncate if use_fused_sampler else None)
    return sampled, logits


def verified(verify: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Speculation goes here instead, once for each run of requests that fits its workspace."""
    result = verify(*args, **kwargs)
    if (step := current_step.get()) is not None:
        step.keep_processed(result[0])
    return result
