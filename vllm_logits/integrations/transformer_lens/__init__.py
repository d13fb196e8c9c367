"""TransformerLens on a vLLM engine or server: logits, loss and the residual stream.

`bridge.py` builds the object that users hold, and `driver.py` runs its forward passes.
"""

from vllm_logits.integrations._versions import require

require("transformer-lens")

from vllm_logits.integrations.transformer_lens.bridge import boot  # noqa: E402

__all__ = ["boot"]
