"""The row kernels: `reduce`, `gather`, `draw` and `pool`. They need torch alone.

`reference` defines them in plain torch. `native` (C++) and `cuda` (Triton) have the same functions.
"""

from collections.abc import Callable
from types import ModuleType

import torch

from vllm_logits.arrays import ARRAYS
from vllm_logits.compute.kernels import cuda, native, reference
from vllm_logits.compute.kernels.layout import Ragged, Reduction
from vllm_logits.logits import Logits


def backend_for(logits: torch.Tensor, top: Ragged) -> ModuleType:
    if logits.is_cuda:
        top_k = cuda.largest_top_k(logits.shape[1], top)
        if cuda.is_verified(logits.device, logits.dtype, logits.shape[1], top_k):
            return cuda
    return native if logits.is_cpu and native.available() else reference


def reduce_uniform(
    reduce: Callable[..., Reduction] | None,
    logits: torch.Tensor,
    target_ids: torch.Tensor,
    top_k: int,
    temperature: float,
) -> Logits:
    """Reduces all rows with one `top_k` and temperature, by `reduce` or else the best backend."""
    rows, vocab_size = logits.shape
    top = Ragged.uniform(rows, top_k, logits.device)
    temperatures = logits.new_full([rows], temperature, dtype=torch.float32)
    reduce = reduce or backend_for(logits, top).reduce
    arrays = reduce(logits, target_ids, temperatures, top)._asdict()
    for name in ("top_ids", "top_logits"):
        arrays[name] = arrays[name].view(rows, top_k)
    arrays = {name: x for name, x in arrays.items() if top_k or ARRAYS[name].option != "top_k"}
    return Logits(vocab_size=vocab_size, temperature=temperature, target_ids=target_ids, **arrays)
