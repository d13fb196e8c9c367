"""The fused row reduction. It needs torch alone, but is faster with our C++ or with Triton."""

from collections.abc import Sequence

import torch

from vllm_logits.checks import VALUE_DTYPES, check_temperature, is_integer, refuse
from vllm_logits.compute.kernels import reduce_uniform
from vllm_logits.logits import NO_TARGET, Logits

__all__ = ["reduce"]


def reduce(
    logits: torch.Tensor,
    target_ids: torch.Tensor | Sequence[int] | None,
    top_k: int = 0,
    temperature: float = 1.0,
) -> Logits:
    """Reduces each row of logits to its statistics and its top-k, on the tensor's own device.

    Args:
        logits: `[R, V]`, in float32, bfloat16 or float16, with any strides.
        target_ids: `[R]`, with -100 for a row that has no target; `None` if no row has one.
            Other ids outside the vocabulary are an error on a CPU. On another device they
            count as no target, because checking them would wait for the device.
        top_k: How many of the highest logits to return, from 0 to V.
        temperature: `logsumexp` and `entropy` are of softmax(logits / temperature).
    """
    if not isinstance(logits, torch.Tensor):
        refuse("logits", "a torch tensor", type(logits))
    if logits.ndim != 2 or logits.shape[1] == 0:
        refuse("logits", "of shape [rows, vocabulary]", list(logits.shape))
    if logits.dtype not in VALUE_DTYPES.values():
        refuse("logits", f"of dtype {', '.join(VALUE_DTYPES)}", logits.dtype)
    if not is_integer(top_k) or not 0 <= top_k <= logits.shape[1]:
        refuse("top_k", f"an integer from 0 to {logits.shape[1]}, the vocabulary's size", top_k)
    temperature = check_temperature("temperature", temperature)
    return reduce_uniform(
        None, logits.detach(), _targets(target_ids, logits), int(top_k), temperature
    )


def _targets(given: torch.Tensor | Sequence[int] | None, logits: torch.Tensor) -> torch.Tensor:
    rows, vocab_size = logits.shape
    if given is None:
        return torch.full((rows,), NO_TARGET, device=logits.device)
    ids = torch.as_tensor(given)
    if ids.shape != (rows,):
        refuse("target_ids", f"of shape [{rows}], one id for each row", list(ids.shape))
    if rows and (ids.is_floating_point() or ids.dtype == torch.bool):
        refuse("target_ids", "integers", ids.dtype)
    ids = ids.to(torch.int64)
    outside = (ids < 0) | (ids >= vocab_size)
    if ids.is_cpu and len(wrong := ids[outside & (ids != NO_TARGET)]):
        refuse("target_ids", f"from 0 to {vocab_size - 1}, or {NO_TARGET}", int(wrong[0]))
    return ids.masked_fill(outside, NO_TARGET).to(logits.device)
