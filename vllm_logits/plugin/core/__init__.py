"""Code that runs in vLLM's engine core, beside the scheduler."""
