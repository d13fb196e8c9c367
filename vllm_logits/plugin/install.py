"""Applies the wrappers. If this vLLM lacks a seam, it refuses all requests for logits instead."""

import functools
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import vllm

from vllm_logits.plugin.compat import survey, versions
from vllm_logits.plugin.compat.patching import Original, when_imported, wrap, wrap_seam
from vllm_logits.plugin.compat.seams import ENTRY_POINTS
from vllm_logits.plugin.errors import logger, refusal
from vllm_logits.plugin.frontend import attributes
from vllm_logits.plugin.frontend.admit import field_wants_logits, wants_logits


@functools.cache
def install() -> None:
    seams, package = versions.seams(), Path(vllm.__file__).parent
    missing = survey.removed(seams)
    # Reading vLLM's source takes over a second in each process, so known files are not read.
    if not versions.has_known_seams() or survey.is_edited(seams, package):
        missing += survey.missing(seams, package)
    when_imported("vllm.outputs", attributes.declare)
    message = _refuse_logits(missing) if missing else None
    if message is None:
        _warn_if_untested()
        for seam in seams:
            if seam.wraps or seam.adds:
                when_imported(seam.module, functools.partial(wrap_seam, seam))
    when_imported("dynamo.vllm.handlers", functools.partial(_install_in_dynamo, message))
    # After a manual `register()`, the processes that the engine starts must load the plugin too.
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "vllm_logits" not in allowed.split(","):
        os.environ["VLLM_PLUGINS"] = f"{allowed},vllm_logits".lstrip(",")
    _warn_of_bypasses()


def _install_in_dynamo(refusal_message: str | None, handlers: ModuleType) -> None:
    from vllm_logits.plugin.dynamo.install import install

    install(refusal_message, handlers)


def _refuse_logits(missing: list[str]) -> str:
    """Makes vLLM's entry points refuse requests for logits, and returns the message they give."""
    installed = f"this vLLM ({vllm.__version__})"
    message = survey.refusal_text("vLLM", versions.SUPPORTED, installed, missing)
    logger.warning(message)

    def guard(original: Original, *args: Any, **kwargs: Any) -> Any:
        for each in (*args, *kwargs.values()):
            if wants_logits(each) or field_wants_logits(each):
                raise refusal(message)
        return original(*args, **kwargs)

    def add_guard(cls: str, method: str, module: ModuleType) -> None:
        if hasattr(owner := getattr(module, cls, None), method):
            wrap(owner, method, guard)

    for place, method in ENTRY_POINTS.items():
        module, cls = place.split(":")
        when_imported(module, functools.partial(add_guard, cls, method))
    return message


def _warn_if_untested() -> None:
    if not versions.is_tested():
        logger.warning(
            f"vllm-logits is tested on vLLM {versions.SUPPORTED}, not {vllm.__version__}. It found "
            "all that it uses, and will check a few rows before it serves any."
        )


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
