"""Code that runs in vLLM's front-end process, which admits requests and delivers outputs."""
