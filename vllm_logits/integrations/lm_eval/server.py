"""Connects the harness to a server."""

import os
from typing import Any

from vllm_logits.client import Client, ServerError, discovery, routes
from vllm_logits.client.backend import ServerBackend
from vllm_logits.client.blocking import wait
from vllm_logits.tokens import Input

_SAMPLE_CHAT = [{"role": "user", "content": "Hi"}]


def connect(base_url: str, model: str) -> tuple[ServerBackend, str]:
    """Returns the back end for a served model or adapter, and the name of its base model."""
    # Users of the harness's own HTTP back ends are used to giving the URL of a route.
    url = str(base_url).rstrip("/").removesuffix("/completions").removesuffix("/chat")
    with Client(url, os.environ.get("VLLM_API_KEY"), max_retries=1) as client:
        try:
            cards = wait(routes.describe(client.transport))["models"]
        except ServerError as error:
            if error.status == 401:
                raise ServerError("The server needs its key. Set VLLM_API_KEY.", 401) from None
            raise
    # Answers are not streamed, so a long one is a long silence, and no timeout would be safe.
    options = {"max_retries": 6, "max_concurrency": 256, "timeout": None}
    name = discovery.find_card(cards, model)["id"]
    return ServerBackend(client.with_options(model=name, **options)), cards[0]["root"]


def check_template(server: ServerBackend, tokenizer: Any) -> None:
    """Checks that the server renders chats as the template of the user's tokenizer does."""
    here = tokenizer.apply_chat_template(_SAMPLE_CHAT, add_generation_prompt=True)["input_ids"]
    if here != server.tokenize([Input(_SAMPLE_CHAT)])[0].ids.tolist():
        raise ValueError(
            f"The server renders chats in another way than {tokenizer.name_or_path}'s template "
            "does. Give that template to vllm serve, as --chat-template, or name no tokenizer."
        )
