"""For commands that are given only a URL: which front end answers there, and what it serves."""

import contextlib
from typing import Any

from vllm_logits.client import errors, served
from vllm_logits.client.blocking import Client
from vllm_logits.client.errors import ServerError

Card = dict[str, Any]


def find(url: str, api_key: str | None, model: str) -> tuple[str, Card]:
    """The client's `frontend`, and the model's card with its `id` and `max_model_len`."""
    if not _are_dynamos(cards := _list_models(url, api_key)):
        return "vllm", served.find_model(cards, model)
    return "dynamo", _find_in_dynamo(url, api_key, cards, model)


def client_options(url: str, api_key: str | None, model: str | None) -> dict[str, Any]:
    """None for `vllm serve`, which needs no model's name, and whose proxy may hide the list."""
    cards = []
    with contextlib.suppress(ServerError):
        cards = _list_models(url, api_key)
    if not _are_dynamos(cards):
        return {}
    if model is None or len(cards) == 1:
        return {"frontend": "dynamo"}
    return {"frontend": "dynamo", "model": _find_in_dynamo(url, api_key, cards, model)["id"]}


def _list_models(url: str, api_key: str | None) -> list[Card]:
    """Tried once, so that a wrong address is reported at once."""
    with Client(url, api_key, max_retries=0) as client:
        return errors.require_list(client._get("models"), "data")


def _are_dynamos(cards: list[Card]) -> bool:
    return any(card.get("owned_by") == "nvidia" and "max_model_len" not in card for card in cards)


def _find_in_dynamo(url: str, api_key: str | None, cards: list[Card], model: str) -> Card:
    """Only a worker knows where its model came from. Others' workers may lack the plugin."""
    named = [card for card in cards if card["id"] == model]
    with Client(url, api_key, frontend="dynamo", max_retries=0) as client:
        for card in (candidates := named or cards):
            try:
                card |= client._post("logits/model", {"model": card["id"]})
            except ServerError:
                if len(candidates) == 1:
                    raise
    return served.find_model(candidates, model)
