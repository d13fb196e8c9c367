"""How the fallback refuses what it cannot run."""

from typing import NoReturn


def refuse(feature: str, way_out: str = "") -> NoReturn:
    raise ValueError(
        f"The CPU fallback (LOGITS_DEVICE=cpu) does not support {feature}. "
        f"{way_out or 'Use a GPU'}, or one of vLLM's own CPU builds."
    )
