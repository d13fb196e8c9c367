"""Scores on a running server."""

import collections
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import httpx2
import torch

from vllm_logits.client import Client, ServerError, batches, errors
from vllm_logits.client.transport import api_url
from vllm_logits.dump.examples import Example
from vllm_logits.dump.teacher import Teacher, revision_of
from vllm_logits.head import Head
from vllm_logits.logits import Logits
from vllm_logits.request.options import View

_IN_FLIGHT = 8  # requests, each of many records


class Server:
    def __init__(self, url: str, api_key: str | None, model: str) -> None:
        self._url, self._api_key, self._model = url, api_key, model
        self._card = self._find_model()

    def teacher(self) -> Teacher:
        """We tokenize here, so the model's tokenizer and configuration must be at hand."""
        from transformers import AutoConfig, AutoTokenizer

        config = AutoConfig.from_pretrained(self._model).get_text_config()
        return Teacher(
            self._model,
            revision_of(self._model, None),
            AutoTokenizer.from_pretrained(self._model),
            config.vocab_size,
            config.hidden_size,
            self._card["max_model_len"],
            torch.bfloat16,  # only for sizing shards
            {"server": True},
        )

    def score(self, view: View, head: Head | None, examples: Iterable[Example]) -> Iterator[Logits]:
        client = Client(self._url, self._api_key, model=self._card["id"], progress=False)
        pending: collections.deque[Future[list[Logits]]] = collections.deque()

        def send(batch: list[Example]) -> list[Logits]:
            views = [example.options(view) for example in batch]
            results = client.score([example.token_ids for example in batch], views=views)
            for rows in results:
                if head is not None and rows.head_id != head.id:
                    raise ValueError(
                        f"--head is {head.id}, but the server's head is {rows.head_id}. Write it "
                        "with the server's --revision and --dtype."
                    )
            return results

        packed = batches.pack(examples, lambda each: batches.size_of_prompt(each.token_ids, view))
        with client, ThreadPoolExecutor(_IN_FLIGHT) as pool:
            for batch in packed:
                pending.append(pool.submit(send, batch))
                if len(pending) == _IN_FLIGHT:
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()

    def _find_model(self) -> dict[str, Any]:
        headers = {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        try:
            response = httpx2.get(api_url(self._url) + "models", headers=headers, timeout=60)
        except httpx2.HTTPError as error:
            raise ServerError(f"The connection to {self._url} failed: {error!r}.") from error
        if not response.is_success:
            raise errors.from_reply(response.status_code, repr(response.text[:300]))
        cards: list[dict[str, Any]] = response.json()["data"]
        for card in cards:
            if self._model in (card["id"], card.get("root")):
                return card
        served = ", ".join(str(card.get("root") or card["id"]) for card in cards)
        raise ValueError(f"The server runs {served}, not {self._model}. Give that as MODEL.")
