"""The reduction on a CPU, by the C++ kernel in csrc/."""

import functools
import importlib
import warnings
from types import ModuleType
from typing import Any

import torch

from vllm_logits.logits import Logits, dtype_name


@functools.cache
def _extension() -> ModuleType:
    return importlib.import_module("vllm_logits.kernels._native")


@functools.cache
def available() -> bool:
    try:
        _extension()
    except ImportError as error:
        warnings.warn(
            f"vllm-logits is using its slower torch kernel: {error}. If Python was started in a "
            "source checkout, that hides the installed wheel; start it in another folder.",
            RuntimeWarning,
            stacklevel=3,
        )
        return False
    return True


def instruction_sets() -> list[str]:
    """The kernel's paths that this CPU runs, fastest first."""
    return _extension().isas() if available() else []


def reduce(
    logits: torch.Tensor,
    target_ids: torch.Tensor,
    top_k: int,
    temperature: float,
    instruction_set: str | None = None,
) -> Logits:
    """See `kernels.reduce`. Uses as many threads as torch does."""
    rows, vocab_size = logits.shape
    if logits.stride(1) != 1:
        logits = logits.clone(memory_format=torch.contiguous_format)
    top_ids = logits.new_empty((rows, top_k), dtype=torch.int32)
    statistics: dict[str, Any] = {
        "target_logits": logits.new_empty(rows, dtype=torch.float32),
        "target_ranks": logits.new_empty(rows, dtype=torch.int32),
        "logsumexp": logits.new_empty(rows, dtype=torch.float32),
        "entropy": logits.new_empty(rows, dtype=torch.float32),
    }
    _extension().reduce(
        # numpy has no bfloat16, so 16-bit values travel as their bits.
        logits=(logits.view(torch.int16) if logits.itemsize == 2 else logits).numpy(),
        dtype=_extension().DType[dtype_name(logits.dtype)],
        target_ids=target_ids.contiguous().numpy(),
        temperature=temperature,
        top_ids=top_ids.numpy(),
        isa=instruction_set or instruction_sets()[0],
        threads=torch.get_num_threads(),
        **{name: array.numpy() for name, array in statistics.items()},
    )
    return Logits(
        vocab_size=vocab_size,
        temperature=temperature,
        top_ids=top_ids if top_k else None,
        top_logits=logits.gather(1, top_ids.long()) if top_k else None,
        target_ids=target_ids,
        **statistics,
    )
