"""Raw logits as tensors from vLLM. Importing this package does not import vLLM."""

import importlib
from typing import TYPE_CHECKING, Any

from vllm_logits import kernels, transforms
from vllm_logits.head import Head
from vllm_logits.logits import Logits
from vllm_logits.params import LogitsParams, View
from vllm_logits.store import open_store

if TYPE_CHECKING:
    from vllm_logits.client import AsyncClient, Client, ServerError, from_openai

__all__ = [
    "AsyncClient",
    "Client",
    "Head",
    "Logits",
    "LogitsParams",
    "ServerError",
    "View",
    "from_openai",
    "kernels",
    "open_store",
    "register",
    "transforms",
]
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    """The clients load on first use, so that the kernels need no HTTP library."""
    if name in __all__:
        return getattr(importlib.import_module("vllm_logits.client"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def register() -> None:
    """Load the plugin into vLLM. vLLM does this by itself; calling it again does nothing."""
    from vllm_logits.plugin.install import install

    install()
