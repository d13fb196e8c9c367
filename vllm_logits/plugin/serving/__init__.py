"""What `http/` (for `vllm serve`) and `dynamo/` (for Dynamo's workers) have in common.

`head`, `model` and `tokenize` compute the answers of the routes in `protocol/routes.py`.
"""
