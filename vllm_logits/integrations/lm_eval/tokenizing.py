"""Hands the harness's requests to `tokens/`, so that they get the ids that `score` would give."""

import logging
from collections.abc import Callable
from typing import Any

from lm_eval import utils

from vllm_logits.tokens import Input, Options, Tokens
from vllm_logits.tokens.inputs import Message
from vllm_logits.tokens.texts import TextEncoder

logger = logging.getLogger(__name__)

# A split holds the ids of a context, and those of its continuation.
Split = tuple[list[int], list[int]]


class RenderedChat(str):
    """A chat's text, which the harness logs and uses as a cache key, with its messages attached.

    The text alone cannot be tokenized: it does not say where the template puts a reply, and some
    tokenizers never turn text into control tokens.
    """

    messages: list[Message]


class RequestEncoder:
    """Tokenizes texts here, and has `encode_chats` render chats where the model runs."""

    def __init__(
        self,
        tokenizer: Any,
        encode_chats: Callable[[list[Input]], list[Tokens]],
        options: Options,
        prefix_id: int | None,
    ) -> None:
        self._texts = TextEncoder(tokenizer)
        self._encode_chats, self._options = encode_chats, options
        self.prefix_id = self._texts.start_id if prefix_id is None else prefix_id

    def render(self, messages: list[Message]) -> RenderedChat:
        """Renders a chat. If its last message is the assistant's, the model will continue that."""
        try:
            [tokens] = self._encode_chats([self._to_answer(messages)])
        except ValueError as error:
            others = [message for message in messages if message["role"] != "system"]
            if others == messages:
                raise
            if not self._options.allow_dropped:
                error.add_note(
                    "If the template takes no system message, which holds a task's description, "
                    "leave it out with --model_args allow_dropped=True."
                )
                raise
            utils.warning_once(logger, f"The system message is left out: {error}")
            return self.render(others)
        spelled = self._texts.vocabulary.spell(tokens.ids.tolist())
        text = RenderedChat(spelled.decode(errors="replace"))
        text.messages = messages
        return text

    def pairs(self, requests: list[tuple[str, str]]) -> list[Split]:
        """Returns the ids of each context and of its continuation."""
        chats = [
            Input(x.messages, y, self._options) for x, y in requests if isinstance(x, RenderedChat)
        ]
        encoded = map(_split, self._encode_chats(chats))
        return [
            next(encoded)
            if isinstance(context, RenderedChat)
            else self._pair(context, continuation)
            for context, continuation in requests
        ]

    def prompts(self, contexts: list[str]) -> list[list[int]]:
        """Returns the ids after which the model generates."""
        chats = [self._to_answer(x.messages) for x in contexts if isinstance(x, RenderedChat)]
        encoded, special = iter(self._encode_chats(chats)), self._options.special_tokens
        return [
            next(encoded).ids.tolist()
            if isinstance(context, RenderedChat)
            else self._texts.split(context, "", special)[0] or [self.prefix_id]
            for context in contexts
        ]

    def document(self, text: str) -> list[int]:
        """Returns the ids that follow the prefix token, which the harness puts first."""
        ids = self._texts(text, None, self._options).ids.tolist() if text else []
        return ids[1:] if ids[:1] == [self.prefix_id] else ids

    def _pair(self, context: str, continuation: str) -> Split:
        # The prefix token stands in for an empty context, in place of any BOS.
        special = self._options.special_tokens and bool(context)
        before, targets = self._texts.split(context, continuation, special)
        if not before and targets[:1] == [self.prefix_id]:
            del targets[0]
        return before or [self.prefix_id], targets

    def _to_answer(self, messages: list[Message]) -> Input:
        is_prefilled = messages[-1]["role"] == "assistant"
        options = self._options.replace(generate=True, continue_final_message=is_prefilled)
        return Input(messages, None, options)


def _split(tokens: Tokens) -> Split:
    assert tokens.is_target is not None
    return tokens.ids[~tokens.is_target].tolist(), tokens.ids[tokens.is_target].tolist()
