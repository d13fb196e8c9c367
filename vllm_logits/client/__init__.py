"""Clients of a `vllm serve` or a Dynamo that has the plugin. They do not need vLLM."""

from vllm_logits.client.asynchronous import AsyncClient
from vllm_logits.client.blocking import Client
from vllm_logits.client.errors import ServerError
from vllm_logits.client.replies import from_openai

__all__ = ["AsyncClient", "Client", "ServerError", "from_openai"]
