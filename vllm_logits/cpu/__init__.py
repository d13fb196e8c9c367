"""Runs the official, CUDA-only vLLM wheel on a CPU when `LOGITS_DEVICE=cpu`.

The scheduler, model runner and sampler are the ones that GPU users run. This package supplies
only what the wheel lacks: attention, and a way to run its Triton kernels.
"""

import importlib.util
import os
from typing import NoReturn

from vllm_logits.cpu import process

_VLLM_CPU_KERNELS = ("vllm._C", "vllm._C_AVX512", "vllm._C_AVX2")


def select_platform() -> str | None:
    """Returns the fallback's class name if the user chose it. vLLM calls this entry point."""
    device = os.environ.get("LOGITS_DEVICE", "").strip().lower()
    if device in ("", "auto"):
        return None
    if device != "cpu":
        raise ValueError(
            f"LOGITS_DEVICE is {device!r}. Set it to 'cpu' to run without a GPU, or unset it."
        )
    from vllm.platforms import cpu_platform_plugin

    if cpu_platform_plugin() is not None and any(map(importlib.util.find_spec, _VLLM_CPU_KERNELS)):
        return None  # This is one of vLLM's own CPU builds, which needs no fallback.
    process.prepare()
    return "vllm_logits.cpu.platform.FallbackPlatform"


def unsupported(feature: str, remedy: str = "Use a GPU") -> NoReturn:
    raise ValueError(
        f"The CPU fallback (LOGITS_DEVICE=cpu) does not support {feature}. "
        f"{remedy}, or one of vLLM's own CPU builds."
    )
