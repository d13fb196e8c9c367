"""Runs `AsyncClient.score`.

It drives the same `Plan` as `scoring/scorer.py`. But it must not block its event loop, and it goes
on after a refusal, so that the caller gets the rows of all the other prompts.
"""

import re

from vllm_logits.checks import OptionError
from vllm_logits.client import batches, routes
from vllm_logits.client.calls import ListCall
from vllm_logits.client.errors import BadRequest
from vllm_logits.client.transport import Transport
from vllm_logits.logits import Logits
from vllm_logits.scoring.arguments import Prompt, Windows
from vllm_logits.scoring.plan import Plan, Prefill
from vllm_logits.tokens import Input, TokenError, Tokens

# No BOS token begins with one of these characters. So a text that does cannot end up with two BOS
# tokens when /v1/completions adds one.
_ORDINARY_START = re.compile(r"""[\w\s"'(#*{-]|$""")


async def score(
    transport: Transport, prompts: list[Prompt], windows: Windows | None, progress: bool
) -> list[Logits]:
    plan = Plan()
    tokenized: dict[int, Tokens] = {}

    def is_plain(given: Input) -> bool:
        """Whether /v1/completions gives this prompt the right tokens, with no call to tokenize."""
        if given.completion is not None or windows is not None or given.is_chat():
            return False
        if isinstance(given.prompt, str):
            return not transport.is_dynamo and bool(_ORDINARY_START.match(given.prompt))
        return True

    async def tokenize(batch: list[batches.Entry]) -> None:
        tokens = await routes.tokenize(transport, [entry.value for entry in batch])
        tokenized.update(zip((entry.indexes[0] for entry in batch), tokens, strict=True))

    async def prefill(batch: list[Prefill]) -> None:
        for request, rows in zip(batch, await routes.prefill(transport, batch), strict=True):
            plan.receive(request, rows)

    with ListCall(plan.completed, len(prompts), transport.max_concurrency, progress) as call:
        inputs = enumerate(prompt.input for prompt in prompts)
        texts = [
            (i, given) for i, given in inputs if given.needs_tokenizer() and not is_plain(given)
        ]
        await call.run(batches.pack_to_tokenize(texts), tokenize)

        for index, (given, view) in enumerate(prompts):
            try:
                if is_plain(given):
                    plan.add_plain(index, given.prompt, view)
                elif not given.needs_tokenizer():
                    plan.add(index, Tokens.of(given.prompt, given.completion), view, windows)
                elif index not in call.refused:
                    plan.add(index, tokenized.pop(index), view, windows)
            except (OptionError, TokenError) as error:
                call.refused[index] = BadRequest(str(error))

        requests = plan.prefills(refused=call.refused)
        await call.run(batches.pack(requests, _size_of, transport.max_prompts), prefill)
        return call.results()


def _size_of(request: Prefill) -> batches.Size:
    return batches.size_of_prompt(request.prompt, request.view)
