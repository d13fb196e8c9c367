"""Clients of a `vllm serve` or a Dynamo that has the plugin. They do not need vLLM.

blocking, asynchronous   are `Client` and `AsyncClient`. `calls` runs their long lists of prompts
backend                  is the `Backend` by which long jobs use a server
batches                  packs prompts into requests, and `retries` handles those that fail
routes                   writes each kind of request, and `replies` holds what comes back
transport, dynamo        speak HTTP to the two kinds of front end
"""

from vllm_logits.client.asynchronous import AsyncClient
from vllm_logits.client.blocking import Client
from vllm_logits.client.errors import ServerError
from vllm_logits.client.replies import from_openai

__all__ = ["AsyncClient", "Client", "ServerError", "from_openai"]
