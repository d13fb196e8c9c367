"""Describes the served model, so that a long job can notice a restart or a change of weights."""

import asyncio
from typing import Any

from vllm_logits.plugin import offered_layers
from vllm_logits.protocol.worker_rpc import WEIGHTS_METHOD, weights_identity

_LOCK = asyncio.Lock()  # With one checksum at a time, the engine can take steps between them.


def describe(engine: Any) -> dict[str, Any]:
    """Returns the model's maximum length, the offered layers, and an id that each start changes."""
    config = engine.vllm_config
    return {
        "instance": config.instance_id,
        "max_model_len": engine.model_config.max_model_len,
        "layers": list(offered_layers.of(config).layers),
    }


async def describe_weights(engine: Any, adapter: Any) -> dict[str, Any]:
    """Returns the `weights_identity` of the model, with its LoRA `adapter` if one is given."""
    # Expert load balancing moves weights between ranks, and a sleeping engine has unloaded them.
    if engine.vllm_config.parallel_config.enable_eplb or await engine.is_sleeping():
        return weights_identity([])
    adapter_id = None if adapter is None else adapter.lora_int_id
    async with _LOCK:
        return weights_identity(await engine.collective_rpc(WEIGHTS_METHOD, args=(adapter_id,)))
