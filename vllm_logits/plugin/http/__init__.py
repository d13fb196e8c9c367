"""`"logits"` on `/v1/completions` and `/v1/chat/completions`.

vLLM's own handlers do all that they always do, and we add to their replies:

handlers -> tee (between a handler and the engine) -> reply or stream -> middleware (ASGI)
"""
