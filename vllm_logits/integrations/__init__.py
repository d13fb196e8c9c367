"""vllm-logits inside other tools. Each subpackage needs an extra, and works without vLLM."""
