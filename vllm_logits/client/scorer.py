"""`score` through a server: has the texts tokenized there, and sends the plan's requests."""

from typing import Any

from vllm_logits.checks import OptionError
from vllm_logits.client import batches, errors
from vllm_logits.client.calls import Entry, ListCall
from vllm_logits.client.errors import ServerError
from vllm_logits.client.transport import Transport
from vllm_logits.logits import Logits
from vllm_logits.request.options import view_options
from vllm_logits.scoring import tokens
from vllm_logits.scoring.inputs import Chat, Item, Windows
from vllm_logits.scoring.plan import Plan, Prefill

_TOKENIZE = "logits/tokenize"
_TOKENIZE_BYTES = 1 << 20  # in one request


class ServerScoring:
    """One call of `score`."""

    def __init__(
        self, transport: Transport, model: str | None, encoding: str, windows: Windows | None
    ) -> None:
        self.plan = Plan()
        self._transport, self._model = transport, model
        self._encoding, self._windows = encoding, windows
        self._tokens: dict[int, Any] = {}

    async def run(self, items: list[Item], call: ListCall[Logits], max_prompts: int) -> None:
        texts = [
            Entry(_pair(item), [index])
            for index, item in enumerate(items)
            if not self._is_plain(item) and _needs_tokenizer(item)
        ]
        packed = batches.pack(texts, _size_of_pair, max_bytes=_TOKENIZE_BYTES)
        await call.run(packed, self._tokenize)
        for index, item in enumerate(items):
            try:
                self._add(index, item)
            except OptionError as error:
                call.refuse(index, error)
        await call.run(batches.pack(self.plan.finish(), _size_of_request, max_prompts), self._score)

    def _is_plain(self, item: Item) -> bool:
        """Whether the prompt can go to the server as it is."""
        is_whole = item.completion is None and self._windows is None
        if isinstance(item.prompt, str):
            return is_whole and self._transport.tokenizes_as_vllm
        return is_whole and not isinstance(item.prompt, Chat)

    def _add(self, index: int, item: Item) -> None:
        if self._is_plain(item):
            self.plan.add_plain(index, item.prompt, item.view)
        elif not _needs_tokenizer(item):
            pair = tokens.of_ids(item.prompt, item.completion)
            self.plan.add(index, pair, item.view, self._windows)
        elif index in self._tokens:  # else the server has refused it
            self.plan.add(index, self._tokens.pop(index), item.view, self._windows)

    async def _tokenize(self, batch: list[Entry]) -> None:
        body = {"model": self._model, "pairs": [entry.value for entry in batch]}
        try:
            reply = await self._transport.post(_TOKENIZE, body)
        except ServerError as error:
            if errors.lacks_route(error):
                error.add_note(errors.NO_ROUTE.format(path=f"/v1/{_TOKENIZE}"))
            raise
        for entry, pair in zip(batch, errors.require_list(reply, "pairs", len(batch)), strict=True):
            ids = tokens.of_ids(pair["token_ids"], None).ids
            self._tokens[entry.indexes[0]] = tokens.Tokens(ids, pair["start"])

    async def _score(self, batch: list[Prefill]) -> None:
        shared = batch[0].view
        ask: dict[str, Any] = {"prompt": view_options(shared), "encoding": self._encoding}
        views = [{} if each.view is shared else view_options(each.view, shared) for each in batch]
        if len(batch) > 1:
            ask |= batches.several_prompts(views if any(views) else None)
        # Not 0 tokens: vLLM generates one either way, and some proxies refuse 0.
        body: dict[str, Any] = {
            "model": self._model,
            "max_tokens": 1,
            "temperature": 0,
            "logits": ask,
        }
        body |= {"prompt": [request.prompt for request in batch], "detokenize": False}
        reply = await self._transport.post("completions", body, can_halve=len(batch) > 1)
        for request, choice in zip(
            batch, errors.require_list(reply, "choices", len(batch)), strict=True
        ):
            if (rows := choice.get("prompt_logits")) is None:
                raise ServerError(errors.NO_PLUGIN.format(field="prompt_logits"))
            errors.check_not_aborted(choice)
            self.plan.receive(request, rows)


def _needs_tokenizer(item: Item) -> bool:
    return not isinstance(item.prompt, list) or isinstance(item.completion, str)


def _pair(item: Item) -> tuple[Any, Any]:
    return item.prompt.messages() if isinstance(item.prompt, Chat) else item.prompt, item.completion


def _size_of_pair(entry: Entry) -> batches.Size:
    return batches.Size(tokens=0, bytes=len(str(entry.value).encode()))


def _size_of_request(request: Prefill) -> batches.Size:
    return batches.size_of_prompt(request.prompt, request.view)
