"""Code that runs in the front end: vLLM's API server, or the process that owns an `LLM`.

A request first meets `self_check.py`, which runs `probe.py` once on an untested engine. `admit.py`
then validates it, with `support.py`. As its rows return, `assemble.py` files them in its
`sequence_rows.py`, which has a `row_buffer.py` for each part. Generated rows wait in `backlog.py`
first. The results go on the `attributes.py` of vLLM's outputs. `chat_renderer.py` serves `tokens/`.
"""
