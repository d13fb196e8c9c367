"""`score` through a server: has the texts tokenized there, and sends the plan's requests."""

import re
from typing import Any

from vllm_logits.checks import OptionError
from vllm_logits.client import batches, errors
from vllm_logits.client.calls import Entry, ListCall
from vllm_logits.client.errors import ServerError
from vllm_logits.client.transport import Transport
from vllm_logits.logits import Logits
from vllm_logits.request.options import view_options
from vllm_logits.scoring.inputs import Item, Windows
from vllm_logits.scoring.plan import Plan, Prefill
from vllm_logits.tokens import Input, TokenError, Tokens

_TOKENIZE = "logits/tokenize"
TOKENIZE_BYTES = 1 << 20  # in one request
# No BOS token is spelled with one of these first, so vLLM adds no second BOS to such a text.
_ORDINARY_START = re.compile(r"""[\w\s"'(#*{-]|$""")


async def tokenize(transport: Transport, model: str | None, inputs: list[Input]) -> list[Tokens]:
    """Has the server run `tokens/` on the inputs, in one request."""
    body = {"model": model, "pairs": [each.to_json() for each in inputs]}
    try:
        reply = await transport.post(_TOKENIZE, body)
    except ServerError as error:
        if errors.lacks_route(error):
            error.add_note(errors.NO_ROUTE.format(path=f"/v1/{_TOKENIZE}"))
        raise
    with errors.decoding():
        return list(map(Tokens.read, errors.require_list(reply, "pairs", len(inputs))))


def size_to_tokenize(given: Input) -> batches.Size:
    return batches.Size(tokens=0, bytes=len(str(given).encode()))


class ServerScoring:
    """One call of `score`."""

    def __init__(
        self, transport: Transport, model: str | None, encoding: str, windows: Windows | None
    ) -> None:
        self.plan = Plan()
        self._transport, self._model = transport, model
        self._encoding, self._windows = encoding, windows
        self._tokens: dict[int, Tokens] = {}

    async def run(self, items: list[Item], call: ListCall[Logits], max_prompts: int) -> None:
        texts = [
            Entry(given, [index])
            for index, (given, _) in enumerate(items)
            if given.needs_tokenizer() and not self._is_plain(given)
        ]
        packed = batches.pack(texts, lambda x: size_to_tokenize(x.value), max_bytes=TOKENIZE_BYTES)
        await call.run(packed, self._tokenize)
        for index, item in enumerate(items):
            try:
                self._add(index, item)
            except (OptionError, TokenError) as error:
                call.refuse(index, error)
        prefills = self.plan.prefills(refused=call.refused)
        await call.run(batches.pack(prefills, _size_of_request, max_prompts), self._score)

    def _is_plain(self, given: Input) -> bool:
        """Whether the prompt can go to /v1/completions as it is, and get the same tokens there."""
        if given.completion is not None or self._windows is not None or given.is_chat():
            return False
        if isinstance(given.prompt, str):
            return self._transport.tokenizes_as_vllm and bool(_ORDINARY_START.match(given.prompt))
        return True

    def _add(self, index: int, item: Item) -> None:
        given, view = item
        if self._is_plain(given):
            self.plan.add_plain(index, given.prompt, view)
        elif not given.needs_tokenizer():
            self.plan.add(index, Tokens.of(given.prompt, given.completion), view, self._windows)
        elif index in self._tokens:  # else the server has refused it
            self.plan.add(index, self._tokens.pop(index), view, self._windows)

    async def _tokenize(self, batch: list[Entry]) -> None:
        encoded = await tokenize(self._transport, self._model, [entry.value for entry in batch])
        self._tokens.update(zip((entry.indexes[0] for entry in batch), encoded, strict=True))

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
            with errors.decoding():
                rows = choice.get("prompt_logits")
            if rows is None:
                raise ServerError(errors.NO_PLUGIN.format(field="prompt_logits"))
            errors.check_not_aborted(choice)
            self.plan.receive(request, rows)


def _size_of_request(request: Prefill) -> batches.Size:
    return batches.size_of_prompt(request.prompt, request.view)
