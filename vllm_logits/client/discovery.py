"""Finds out which front end answers at a URL and what it serves, for commands given only a URL."""

import contextlib
from typing import Any

from vllm_logits.client import routes
from vllm_logits.client.blocking import Client, wait
from vllm_logits.client.errors import ServerError
from vllm_logits.client.retries import Waiter

# An entry of /v1/models. Its `id` is the served name, and its `root` is where it was loaded from.
Card = dict[str, Any]


def find(url: str, api_key: str | None, model: str | None) -> tuple[str, Card]:
    """Returns the `frontend` to give a client, and the model's card, with `max_model_len`.

    With no `model`, it is the base model of a `vllm serve`, or the only model of Dynamo.
    """

    async def look() -> tuple[str, Card]:
        is_dynamo = _is_dynamo(cards := await client.transport.models())
        if model is None and (not cards or (is_dynamo and len(cards) > 1)):
            raise ValueError(f"The server runs {len(cards)} models. Dump the one that you mean.")
        name = model or cards[0]["id"]
        if is_dynamo:
            return "dynamo", await _find_in_dynamo(client, cards, name)
        return "vllm", find_card(cards, name)

    # With no retries, a wrong address is reported at once.
    with Client(url, api_key, max_retries=0) as client:
        return wait(Waiter().wait_for(look))


def client_options(url: str, api_key: str | None, model: str | None) -> dict[str, Any]:
    """Returns what `Client` needs beside the URL. For `vllm serve` that is nothing."""
    with Client(url, api_key, max_retries=0) as client:
        cards = []
        with contextlib.suppress(ServerError):  # A proxy may not pass the list of models.
            cards = wait(client.transport.models())
        if not _is_dynamo(cards):
            return {}
        if model is None or len(cards) == 1:
            return {"frontend": "dynamo"}
        return {"frontend": "dynamo", "model": wait(_find_in_dynamo(client, cards, model))["id"]}


def find_card(cards: list[Card], name: str) -> Card:
    """Returns the model or adapter that is served under `name`, or else was loaded from it."""
    for key in ("id", "root"):
        for card in cards:
            if card.get(key) == name:
                return card
    served = ", ".join(str(card.get("root") or card["id"]) for card in cards)
    raise ValueError(f"The server runs {served}, not {name}. Give that as the model.")


def _is_dynamo(cards: list[Card]) -> bool:
    return any(card.get("owned_by") == "nvidia" and "max_model_len" not in card for card in cards)


async def _find_in_dynamo(client: Client, cards: list[Card], model: str) -> Card:
    """Dynamo's cards lack `root`, so the workers are asked. Other models' may lack the plugin."""
    candidates = [card for card in cards if card["id"] == model] or cards
    dynamo = client.with_options(frontend="dynamo")
    for card in candidates:
        try:
            card |= await routes.describe(dynamo.transport, model=card["id"])
        except ServerError:
            if len(candidates) == 1:
                raise
    return find_card(candidates, model)
