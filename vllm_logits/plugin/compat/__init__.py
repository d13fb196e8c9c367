"""What we wrap and read in vLLM, and how its releases differ."""
