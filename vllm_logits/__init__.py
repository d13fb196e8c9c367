"""Raw logits as tensors from vLLM. Importing this package does not import vLLM."""

import importlib
from typing import TYPE_CHECKING, Any

from vllm_logits import kernels, transforms
from vllm_logits.logits import Logits
from vllm_logits.outputs import from_output

# These names are imported on first use, so that the kernels and the transforms need only torch.
_LAZY = {
    "client": ("AsyncClient", "Client", "ServerError", "from_openai"),
    "dump.write_store": ("write_store",),
    "head": ("Head",),
    "request.options": ("LogitsParams", "View"),
    "scoring.engine_backend": ("score",),
    "store": ("open_store",),
}
if TYPE_CHECKING:
    from vllm_logits.client import AsyncClient, Client, ServerError, from_openai
    from vllm_logits.dump.write_store import write_store
    from vllm_logits.head import Head
    from vllm_logits.request.options import LogitsParams, View
    from vllm_logits.scoring.engine_backend import score
    from vllm_logits.store import open_store
else:

    def __getattr__(name: str) -> Any:
        for module, names in _LAZY.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "AsyncClient",
    "Client",
    "Head",
    "Logits",
    "LogitsParams",
    "ServerError",
    "View",
    "from_openai",
    "from_output",
    "kernels",
    "open_store",
    "register",
    "score",
    "transforms",
    "write_store",
]
__version__ = "0.2.0"


def register() -> None:
    """Load the plugin into vLLM. vLLM does this by itself; calling it again does nothing."""
    from vllm_logits.plugin.install import install

    install()
