"""Hidden states back to logits."""

from vllm_logits.head.head import Head

__all__ = ["Head"]
