"""Logits from the workers of NVIDIA Dynamo, whose front end we cannot change.

`install` wraps Dynamo's handlers if a process imports them. A request then passes through:

handlers -> exchange (between a handler and the engine), or questions (for our client)

`vllm_logits/nvext.py` says where asks and rows travel in Dynamo's messages.
"""
