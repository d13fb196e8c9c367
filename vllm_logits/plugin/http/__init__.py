"""`"logits"` on `/v1/completions`, `/v1/chat/completions` and `/inference/v1/generate`.

vLLM's own handlers do all that they always do, and we add to their replies:

handlers -> tee (between a handler and the engine) -> reply or stream -> writer

`middleware` sets these up for each request, `field` finds the field on any other route,
and `tokenize` is a route of our own.
"""
