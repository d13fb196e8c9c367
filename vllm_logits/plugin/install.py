"""Puts the wrappers in place, or, on a vLLM that we do not know, a refusal."""

import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import vllm

from vllm_logits.plugin.compat import survey, versions
from vllm_logits.plugin.compat.patching import when_imported, wrap, wrap_seam
from vllm_logits.plugin.compat.seams import ENTRANCES
from vllm_logits.plugin.errors import refusal
from vllm_logits.plugin.frontend.admit import asks, field_asks

logger = logging.getLogger("vllm.logits")


@functools.cache
def install() -> None:
    seams, package = versions.seams(), Path(vllm.__file__).parent
    lacking = survey.removed(seams)
    # The survey takes over a second in each process.
    if not versions.has_known_seams() or survey.is_edited(seams, package):
        lacking += survey.missing(seams, package)
    when_imported("vllm.outputs", _declare_attributes)
    fault = _refuse_logits(lacking) if lacking else None
    if fault is None:
        _warn_if_untested()
        for seam in seams:
            if seam.wraps or seam.adds:
                when_imported(seam.module, functools.partial(wrap_seam, seam))
    when_imported("dynamo.vllm.handlers", functools.partial(_adapt_dynamo, fault))
    _include_in_child_processes()
    _warn_of_bypasses()


def _declare_attributes(outputs: ModuleType) -> None:
    from vllm_logits.plugin.frontend import attributes

    attributes.declare(outputs.RequestOutput, outputs.CompletionOutput)


def _adapt_dynamo(fault: str | None, handlers: ModuleType) -> None:
    from vllm_logits.plugin.dynamo.install import install

    install(fault, handlers)


def _refuse_logits(lacking: list[str]) -> str:
    """Returns the refusal."""
    installed = f"this vLLM ({vllm.__version__})"
    message = survey.refusal_text("vLLM", versions.SUPPORTED, installed, lacking)
    logger.warning(message)

    def guard(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if any(asks(argument) or field_asks(argument) for argument in (*args, *kwargs.values())):
            raise refusal(message)
        return original(*args, **kwargs)

    def guard_entrance(cls: str, method: str, module: ModuleType) -> None:
        if hasattr(owner := getattr(module, cls, None), method):
            wrap(owner, method, guard)

    for module, cls, method in ENTRANCES:
        when_imported(module, functools.partial(guard_entrance, cls, method))
    return message


def _warn_if_untested() -> None:
    if not versions.is_tested():
        logger.warning(
            f"vllm-logits is tested on vLLM {versions.SUPPORTED}, not {vllm.__version__}. It found "
            "all that it uses, and will check a few rows before it serves any."
        )


def _include_in_child_processes() -> None:
    """After `register()` by hand, the engine's own processes need the plugin too."""
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "vllm_logits" not in allowed.split(","):
        os.environ["VLLM_PLUGINS"] = f"{allowed},vllm_logits".lstrip(",")


def _warn_of_bypasses() -> None:
    from vllm import envs
    from vllm.platforms import current_platform

    if getattr(envs, "VLLM_USE_RUST_FRONTEND", False):
        logger.warning(
            'The Rust front end bypasses vllm-logits: requests with "logits" will get none. '
            "Unset VLLM_USE_RUST_FRONTEND to serve them."
        )
    if not current_platform.device_type:
        logger.warning(
            "vLLM found no GPU. To run slowly on the CPU instead, set LOGITS_DEVICE=cpu in the "
            "environment before importing vLLM; if VLLM_PLUGINS is set, add vllm_logits_cpu to it."
        )
