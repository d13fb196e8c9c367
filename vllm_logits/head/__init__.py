"""A model's LM head on its own, which turns stored hidden states back into logits."""

from vllm_logits.head.head import Head

__all__ = ["Head"]
