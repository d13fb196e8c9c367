"""The methods that the plugin adds to vLLM's workers, by the names that `collective_rpc` takes."""

import hashlib
from typing import Any

HEAD_METHOD = "vllm_logits_head"  # It runs `read_head` of plugin/worker/head_reader.py.
WEIGHTS_METHOD = "vllm_logits_weights"  # It runs `describe` of plugin/worker/weights.py.


def weights_identity(ranks: list[Any]) -> dict[str, str | None]:
    """Joins the workers' answers to `WEIGHTS_METHOD`. The values are None if any has none.

    `weights_id` is a checksum of samples of every tensor of the model, and of any LoRA adapter, as
    the workers hold them. So two ids are comparable only if their `weights_layout` is the same.
    """

    def digest(key: str) -> str | None:
        values = [rank[key] for rank in ranks] if all(ranks) else []
        return hashlib.sha256(str(values).encode()).hexdigest()[:16] if values else None

    return {"weights_id": digest("checksum"), "weights_layout": digest("layout")}
