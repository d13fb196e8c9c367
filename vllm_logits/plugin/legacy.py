"""The layout of the 0.1 fork: dense prompt logits inside `prompt_logprobs`."""

import os
from typing import Any

import torch

from vllm_logits.params import OptionError, View

VIEW = View(dense=True, dtype="float32")


def is_default() -> bool:
    return os.environ.get("LOGITS_IN_PROMPT_LOGPROBS", "").strip().lower() in ("1", "true")


def check(params: Any) -> None:
    if params.prompt_logprobs is None:
        problem = "needs prompt_logprobs. Set prompt_logprobs=0."
    elif params.flat_logprobs:
        problem = "cannot put a tensor into flat logprobs. Set flat_logprobs=False."
    elif params.prompt_logprob_start:
        problem = "fills prompt_logprobs[1], which prompt_logprob_start leaves out. Unset that."
    else:
        return
    raise OptionError("logits.in_prompt_logprobs", f"(or LOGITS_IN_PROMPT_LOGPROBS) {problem}")


def table(dense: torch.Tensor, logprob: float) -> torch.Tensor:
    """`[T, V + 1]`: the logits, and then a column that repeats one ordinary logprob."""
    return torch.nn.functional.pad(dense, (0, 1), value=logprob)


def first_entry(prompt_logprobs: Any) -> Any:
    """The second prompt token's own entry, which vLLM lists first. None for a one-token prompt."""
    if prompt_logprobs is None or len(prompt_logprobs) < 2 or not prompt_logprobs[1]:
        return None
    return next(iter(prompt_logprobs[1].values()))
