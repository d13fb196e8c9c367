"""In a worker: tells whether the model's weights have changed, and names them by a checksum."""

import hashlib
import importlib.metadata
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

logger = logging.getLogger("vllm.logits")

METHOD = "vllm_logits_weights"  # The name of `describe` for `collective_rpc`.
_SAMPLED_BYTES = 4096  # of each tensor
_loads, _adapter_numbers = 0, itertools.count()


def note_load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wraps the end of vLLM's own updates, and the loaders that a model's `load_weights` calls."""
    global _loads
    _loads += 1
    return original(*args, **kwargs)


def loads() -> int:
    """Returns a count that rises whenever any model in this process loads weights."""
    return _loads


def describe(worker: Any, adapter_id: int | None = None) -> dict[str, Any] | None:
    """A method of every worker, about its share of the model. None if that cannot be read.

    Returns:
        `loads`. A `checksum` of the model and of that LoRA adapter. Their `layout`, which is all
        else that decides how the same model lies in memory. And for each of the loaded `adapters`,
        its id and a number that is new whenever it is loaded again.
    """
    from vllm.utils.gpu_sync_debug import gpu_sync_allowed

    runner = worker.model_runner
    try:
        tensors = [*runner.model.parameters()]
        device = (
            torch.cuda.get_device_name() if runner.device.type == "cuda" else runner.device.type
        )
        layout = [importlib.metadata.version("vllm"), device, runner.model_config.quantization]
        layout += [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
        manager = getattr(runner, "lora_manager", None)
        adapters = {} if manager is None else manager._adapter_manager.list_adapters()
        if adapter_id is not None:
            tensors += _adapter_tensors(adapters[adapter_id])
        with gpu_sync_allowed():
            checksum = _checksum(tensors, runner.device)
    except Exception:  # A worker that raises may leave its engine out of step.
        logger.debug("The weights could not be read.", exc_info=True)
        return None
    layout_id = hashlib.sha256(str(layout).encode()).hexdigest()
    loaded = [
        (own_id, vars(adapter).setdefault("_logits_number", next(_adapter_numbers)))
        for own_id, adapter in adapters.items()
    ]
    return {"loads": _loads, "checksum": checksum, "layout": layout_id, "adapters": loaded}


def _adapter_tensors(adapter: Any) -> Iterator[torch.Tensor]:
    for _, layer in sorted(adapter.loras.items()):
        for part in (layer.lora_a, layer.lora_b):  # A fused layer has a list of each.
            pieces = part if isinstance(part, list) else [part]
            yield from (piece for piece in pieces if piece is not None)


def _checksum(tensors: Iterable[torch.Tensor], device: torch.device) -> str:
    """Reads each tensor's memory as bytes, so that any dtype or packing will do."""
    samples = []
    for tensor in tensors:
        raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        raw = raw.set_(tensor.untyped_storage())[tensor.storage_offset() * tensor.itemsize :]
        # An odd stride reaches every byte of a value, and many columns of a matrix.
        stride = tensor.nbytes // _SAMPLED_BYTES | 1
        samples.append(raw[: tensor.nbytes : stride].to(device))
    return hashlib.sha256(torch.cat(samples).cpu().numpy().tobytes()).hexdigest()
