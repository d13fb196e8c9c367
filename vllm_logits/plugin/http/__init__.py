"""Serves `"logits"` on `/v1/completions`, `/v1/chat/completions` and `/inference/v1/generate`.

vLLM's own handlers run as usual, and we add to their replies. A request passes through:

middleware -> handlers -> options -> interceptor -> the engine -> reply or stream -> writer

`guard` refuses the field on any other route. `own_routes` adds routes for our client.
"""
