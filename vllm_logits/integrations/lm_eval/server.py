"""Runs the harness's requests on a server."""

import functools
import os
from typing import Any

from vllm_logits.client import Client, ServerError, batches, errors, scorer, served
from vllm_logits.client.watching import WatchedServer
from vllm_logits.logits import Logits
from vllm_logits.tokens import Input, Tokens

_SAMPLE_CHAT = [{"role": "user", "content": "Hi"}]


class OnServer:
    """`max_length` is the most tokens that the model is given at once."""

    def __init__(self, base_url: str, model: str, max_length: int | None) -> None:
        # The harness's own HTTP back ends take the whole route.
        url = str(base_url).rstrip("/").removesuffix("/completions").removesuffix("/chat")
        with Client(url, os.environ.get("VLLM_API_KEY"), max_retries=1) as client:
            try:
                cards = client._describe()["models"]
            except ServerError as error:
                if error.status == 401:
                    raise ServerError("The server needs its key. Set VLLM_API_KEY.", 401) from None
                raise
            # A long answer is not streamed, so no silence is too long.
            options = {"max_retries": 6, "max_concurrency": 256, "timeout": None}
            name = served.find_model(cards, model)["id"]
            self._server = WatchedServer(client, model=name, **options)
        self.base_model: str = cards[0]["root"]  # adapters come after it
        room = self._server.max_model_len - 1  # vLLM keeps one token for an answer
        self.max_length = min(max_length or room, room)
        self._unchecked: Any = None

    def check_tokenizer(self, tokenizer: Any, is_chosen: bool) -> None:
        """If the user has chosen the tokenizer, its chat template is checked at the first chat."""
        self._unchecked = (
            tokenizer if is_chosen and getattr(tokenizer, "chat_template", None) else None
        )
        advice = "Give the server's tokenizer as the model argument tokenizer."
        self._server.check_tokenizer(tokenizer, f"that of {tokenizer.name_or_path}", advice)

    def tokenize(self, inputs: list[Input]) -> list[Tokens]:
        client, encoded = self._server.client, []
        if inputs and self._unchecked is not None:
            self._check_template(self._unchecked)
            self._unchecked = None
        for batch in batches.pack(inputs, scorer.size_to_tokenize, max_bytes=scorer.TOKENIZE_BYTES):
            encoded += self._server.call(functools.partial(client._tokenize, batch))
        return encoded

    def _check_template(self, tokenizer: Any) -> None:
        here = tokenizer.apply_chat_template(_SAMPLE_CHAT, add_generation_prompt=True)["input_ids"]
        [there] = self._server.call(lambda: self._server.client._tokenize([Input(_SAMPLE_CHAT)]))
        if here != there.ids.tolist():
            raise ValueError(
                f"The server renders chats in another way than {tokenizer.name_or_path}'s template "
                "does. Give that template to vllm serve, as --chat-template, or name no tokenizer."
            )

    def score(self, contexts: list[list[int]], continuations: list[list[int]]) -> list[Logits]:
        client = self._server.client
        return self._server.call(lambda: client.score(contexts, continuations, top_k=1))

    def generate(self, prompts: list[list[int]], options: dict[str, Any]) -> list[list[int]]:
        def work() -> list[list[int]]:
            replies = self._server.client.generate(prompts, {"output": {}}, **options)
            for reply in replies:
                errors.check_not_aborted(reply.response["choices"][0])
                [answer] = reply.outputs
                if (
                    answer.finish_reason == "length"
                    and len(answer.token_ids) < options["max_tokens"]
                ):
                    raise ValueError(
                        f"The server cut an answer at {len(answer.token_ids):,} tokens. Raise "
                        "max_new_tokens in its generation config, or lower max_gen_toks."
                    )
            return [reply.outputs[0].token_ids for reply in replies]

        return self._server.call(work)
