"""Describes the served model, so that a long job can notice a restart or a change of weights."""

import asyncio
import hashlib
from typing import Any

from vllm_logits.plugin.worker import weights

_LOCK = asyncio.Lock()  # With one checksum at a time, the engine can take steps between them.
_WORKERS_KEYS = {"weights_id": "checksum", "weights_layout": "layout"}


def describe(engine: Any) -> dict[str, Any]:
    """Returns the model's maximum length, and an `instance` id that is new at each start."""
    length = engine.model_config.max_model_len
    return {"instance": engine.vllm_config.instance_id, "max_model_len": length}


async def describe_weights(engine: Any, adapter: Any) -> dict[str, Any]:
    """Returns `weights_id` and `weights_layout`, which are None if the weights cannot be read.

    The id is a checksum of samples of every tensor of the model and of the LoRA `adapter`, if any,
    as the workers hold them. So two servers' ids are comparable only if their layouts are equal.
    """
    # Expert load balancing moves weights between ranks, and a sleeping engine has unloaded them.
    if not (engine.vllm_config.parallel_config.enable_eplb or await engine.is_sleeping()):
        adapter_id = None if adapter is None else adapter.lora_int_id
        async with _LOCK:
            ranks = await engine.collective_rpc(weights.METHOD, args=(adapter_id,))
        if all(ranks):
            return {name: _digest([x[key] for x in ranks]) for name, key in _WORKERS_KEYS.items()}
    return dict.fromkeys(_WORKERS_KEYS)


def _digest(values: list[Any]) -> str:
    return hashlib.sha256(str(values).encode()).hexdigest()[:16]
