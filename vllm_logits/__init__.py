"""Raw logits as tensors from vLLM. Importing this package does not import vLLM."""

from vllm_logits import kernels, transforms
from vllm_logits.client import AsyncClient, Client, ServerError, from_openai
from vllm_logits.head import Head
from vllm_logits.logits import Logits
from vllm_logits.params import LogitsParams, View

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
    "register",
    "transforms",
]
__version__ = "0.2.0"


def register() -> None:
    """Load the plugin into vLLM. vLLM does this by itself; calling it again does nothing."""
    from vllm_logits.plugin.install import install

    install()
