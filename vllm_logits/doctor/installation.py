"""Checks versions, the device, kernels and seams. It never imports vLLM, which may be broken."""

import importlib.metadata
import importlib.util
import os
import platform
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from vllm_logits.compute.kernels import cuda, native
from vllm_logits.doctor import Finding
from vllm_logits.plugin.compat import survey, versions

_TYPICAL = torch.float16, 151_936, 128  # The kernel is tried on this dtype, vocabulary and top_k.


def examine() -> Iterator[Finding]:
    packages = (f"{name} {_version(name)}" for name in ("torch", "triton", "transformers"))
    yield Finding("vllm-logits", _version("vllm-logits"))
    yield Finding("Python", ", ".join([platform.python_version(), *packages]))
    yield from _device()
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None or _version("vllm") == "absent":
        yield Finding("vLLM", f"is not installed. Install vLLM {versions.SUPPORTED}.", False)
        return
    if versions.is_tested():
        yield Finding("vLLM", _version("vllm"))
    else:
        advice = f"Install vLLM {versions.SUPPORTED}, or another vllm-logits."
        yield Finding("vLLM", f"{_version('vllm')} has not been tested. {advice}", False)
    yield _plugin()
    for seam in versions.seams():
        missing = survey.missing([seam], Path(spec.origin).parent)
        detail = f"missing: {', '.join(missing)}" if missing else f"found: {seam}"
        yield Finding("seam", detail, not missing)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "absent"


def _device() -> Iterator[Finding]:
    fallback = os.environ.get("LOGITS_DEVICE", "").strip().lower() == "cpu"
    on_gpu = torch.cuda.is_available() and not fallback
    with warnings.catch_warnings(record=True, action="always") as caught:
        fast = cuda.is_verified(torch.device(0), *_TYPICAL) if on_gpu else native.available()
    if on_gpu:
        yield Finding("device", f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}")
    else:
        hint = "by the fallback" if fallback else "no GPU; vLLM's own wheel needs LOGITS_DEVICE=cpu"
        yield Finding("device", f"CPU, {platform.machine()}: {hint}")
    if fast:
        yield Finding("kernel", "Triton" if on_gpu else f"native, {native.instruction_sets()[0]}")
    else:
        yield Finding("kernel", str(caught[-1].message) if caught else "torch", False)


def _plugin() -> Finding:
    allowed = os.environ.get("VLLM_PLUGINS")
    if "vllm_logits" not in importlib.metadata.entry_points(group="vllm.general_plugins").names:
        problem = "vLLM cannot find it. Install vllm-logits with pip, not by copying its folder."
    elif allowed is not None and "vllm_logits" not in allowed.split(","):
        problem = "VLLM_PLUGINS leaves it out. Add vllm_logits to that, or unset it."
    elif os.environ.get("VLLM_USE_RUST_FRONTEND", "0") not in ("", "0"):
        problem = "the Rust front end bypasses it. Unset VLLM_USE_RUST_FRONTEND."
    else:
        return Finding("plugin", "vLLM will load it")
    return Finding("plugin", problem, False)
