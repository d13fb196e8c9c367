"""Refuses the placeholder tokens that stand for images, video or audio."""

from typing import Any

import numpy as np

from vllm_logits.tokens.inputs import TokenError

USE_CHAT = 'Send it with its media through chat (LLM.chat or Client.chat), and ask for "prompt".'
_ATTRIBUTES = [
    f"{kind}_token_{suffix}"
    for kind in ("image", "video", "audio", "boi")
    for suffix in ("id", "index")
]


def placeholder_ids(hf_config: Any) -> list[int]:
    """Returns the placeholder ids that a transformers config names."""
    values = (vars(hf_config).get(name) for name in _ATTRIBUTES)
    return [value for value in values if isinstance(value, int)]


def check_no_placeholder(ids: Any, placeholders: list[int]) -> None:
    """Refuses ids with a placeholder, since the model was never trained on one without media."""
    if placeholders and (found := np.isin(ids, placeholders)).any():
        raise TokenError(
            f"The id {ids[found.argmax()]} is a placeholder for an image, a video or a sound, "
            f"which is missing. {USE_CHAT}"
        )
