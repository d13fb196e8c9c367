"""How rows travel between vLLM's processes."""
