"""Random LoRA adapters."""

import json

import safetensors.torch
import torch
from vllm.lora.request import LoRARequest

from support.engines import VLLM
from support.oracle import Oracle

LORA = {"enable_lora": True, "max_lora_rank": 8}
# Before vLLM 0.35, an adapter may change the LM head unless the engine names other modules.
LORA |= {"lora_target_modules": ["qkv_proj", "down_proj"]} if VLLM < (0, 35) else {}


def adapter(model, folder, targets, seed=1):
    """Writes a random adapter. Returns its `LoRARequest`, and an `Oracle` with it merged in."""
    torch.manual_seed(seed)
    merged, weights = Oracle(model), {}
    for name, layer in merged.model.named_modules():
        if name.rpartition(".")[2] in targets:
            a, b = torch.randn(8, layer.in_features) / 8, torch.randn(layer.out_features, 8) / 8
            layer.weight.data += b @ a
            weights |= {
                f"base_model.model.{name}.lora_{k}.weight": w for k, w in (("A", a), ("B", b))
            }
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest("adapter", 1, str(folder)), merged
