"""The plugin: wrappers around vLLM's methods, which `install.py` applies in every vLLM process.

A request for logits passes through `http/` or `dynamo/` if it comes to a server, and then through
`frontend/`, `core/` and `worker/`. Its rows return through `ipc/` to `frontend/`. `compat/` lists
what is wrapped. A wrapper takes vLLM's original method first, and then that method's arguments.
"""
