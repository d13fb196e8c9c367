"""Runs the official, CUDA-only vLLM wheel on a CPU when `LOGITS_DEVICE=cpu`.

The scheduler, model runner and sampler are the ones that GPU users run. This package supplies
only what the wheel lacks: attention, and a way to run its Triton kernels.
"""

import importlib.util
import os

from vllm_logits.cpu import process

_VLLM_CPU_KERNELS = ("vllm._C", "vllm._C_AVX512", "vllm._C_AVX2")


def select_platform() -> str | None:
    """vLLM's platform entry point: the fallback's class name, if the user chose it."""
    device = os.environ.get("LOGITS_DEVICE", "").strip().lower()
    if device in ("", "auto"):
        return None
    if device != "cpu":
        raise ValueError(
            f"LOGITS_DEVICE is {device!r}. Set it to 'cpu' to run without a GPU, or unset it."
        )
    if _vllm_is_built_for_cpu():
        return None
    process.prepare()
    return "vllm_logits.cpu.platform.FallbackPlatform"


def _vllm_is_built_for_cpu() -> bool:
    from vllm.platforms import cpu_platform_plugin

    return cpu_platform_plugin() is not None and any(
        importlib.util.find_spec(name) for name in _VLLM_CPU_KERNELS
    )
