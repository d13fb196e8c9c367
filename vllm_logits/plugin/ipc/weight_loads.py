"""Counts the loads of model weights in this process, so that others can notice an update."""

from typing import Any

from vllm_logits.plugin.compat.patching import Original

count = 0


def record(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Wraps vLLM's own weight updates, and the loaders that a model's `load_weights` calls."""
    global count
    count += 1
    return original(*args, **kwargs)
