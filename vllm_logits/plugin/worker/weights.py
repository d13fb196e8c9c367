"""Describes a worker's weights, so that the engine core and clients can tell when they change."""

import hashlib
import importlib.metadata
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from vllm_logits.plugin.errors import logger
from vllm_logits.plugin.ipc import weight_loads

_SAMPLED_BYTES = 4096  # The checksum reads about this much of each tensor.
_adapter_numbers = itertools.count()


def describe(worker: Any, adapter_id: int | None = None) -> dict[str, Any] | None:
    """Returns a report on this worker's shard of the model, or None if that cannot be read.

    `checksum` covers the model and the given LoRA adapter. `layout` hashes all else that decides
    the bytes in memory. `loads` counts weight loads. `adapters` has the id of each loaded adapter,
    with a number that changes whenever it is loaded again.
    """
    from vllm.utils.gpu_sync_debug import gpu_sync_allowed

    runner = worker.model_runner
    try:
        tensors = [*runner.model.parameters()]
        kind = runner.device.type
        device = torch.cuda.get_device_name() if kind == "cuda" else kind
        layout = [importlib.metadata.version("vllm"), device, runner.model_config.quantization]
        layout += [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
        manager = getattr(runner, "lora_manager", None)
        adapters = {} if manager is None else manager._adapter_manager.list_adapters()
        if adapter_id is not None:
            tensors += _adapter_tensors(adapters[adapter_id])
        with gpu_sync_allowed():
            checksum = _checksum(tensors, runner.device)
    except Exception:  # If a worker raised, the engine could mix up the replies to later RPCs.
        logger.debug("The weights could not be read.", exc_info=True)
        return None
    layout_id = hashlib.sha256(str(layout).encode()).hexdigest()
    loaded = [
        (own_id, vars(adapter).setdefault("_logits_number", next(_adapter_numbers)))
        for own_id, adapter in adapters.items()
    ]
    loads = weight_loads.count
    return {"loads": loads, "checksum": checksum, "layout": layout_id, "adapters": loaded}


def _adapter_tensors(adapter: Any) -> Iterator[torch.Tensor]:
    for _, layer in sorted(adapter.loras.items()):
        for part in (layer.lora_a, layer.lora_b):  # A fused layer has a list of each.
            pieces = part if isinstance(part, list) else [part]
            yield from (piece for piece in pieces if piece is not None)


def _checksum(tensors: Iterable[torch.Tensor], device: torch.device) -> str:
    """Hashes a sample of each tensor's raw bytes, which works for any dtype or quantisation."""
    samples = []
    for tensor in tensors:
        raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        raw = raw.set_(tensor.untyped_storage())[tensor.storage_offset() * tensor.itemsize :]
        # An odd stride reaches every byte of a value, and many columns of a matrix.
        stride = tensor.nbytes // _SAMPLED_BYTES | 1
        samples.append(raw[: tensor.nbytes : stride].to(device))
    return hashlib.sha256(torch.cat(samples).cpu().numpy().tobytes()).hexdigest()
