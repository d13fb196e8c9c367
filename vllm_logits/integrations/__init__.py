"""Plugs vllm-logits into other tools. Each subpackage needs its extra, but not vLLM."""
