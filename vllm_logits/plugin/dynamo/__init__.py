"""Serves logits from the workers of NVIDIA Dynamo, whose own front end we cannot change.

In this package, "front end" means Dynamo's HTTP server. `install` wraps a worker's handlers with
those in `handlers`. They pass a request for logits to `interceptor`, and a call of one of our own
routes to `own_routes`. `protocol/nvext.py` says where options and rows go in Dynamo's messages.
"""
