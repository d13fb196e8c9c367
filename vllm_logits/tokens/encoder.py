"""The entry point that turns any input into its tokens."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

from vllm_logits.tokens import media
from vllm_logits.tokens.chats import ANSWER_REPLACED, ChatEncoder
from vllm_logits.tokens.inputs import Input, Renderer, TokenError, Tokens
from vllm_logits.tokens.rendering import Template
from vllm_logits.tokens.texts import TextEncoder

_Text = str | list[int]


class Encoder:
    """Tokenizes inputs for one model, on one thread at a time.

    Args:
        get_tokenizer: It is not called for inputs of ids, since an engine may have no tokenizer.
        renderer: It runs the chat template, and is needed only for chats.
        placeholders: These ids stand for images, video and audio, and are refused.
    """

    def __init__(
        self,
        get_tokenizer: Callable[[], Any],
        renderer: Renderer | None = None,
        placeholders: list[int] | None = None,
    ) -> None:
        self._get_tokenizer, self._renderer = get_tokenizer, renderer
        self._placeholders = placeholders or []

    def __call__(self, given: Input) -> Tokens:
        tokens = self._chats(given) if given.is_chat() else self._without_template(given)
        media.check_no_placeholder(tokens.ids, self._placeholders)
        return tokens

    def for_another_thread(self) -> "Encoder":
        """Returns an encoder with caches and a renderer of its own.

        The tokenizer is shared. That is safe, as vLLM itself uses it from several threads.
        """
        return Encoder(self._get_tokenizer, copy.copy(self._renderer), self._placeholders)

    @functools.cached_property
    def texts(self) -> TextEncoder:
        return TextEncoder(self._get_tokenizer())

    @functools.cached_property
    def _chats(self) -> ChatEncoder:
        assert self._renderer is not None
        return ChatEncoder(Template(self._renderer, self.texts))

    def _without_template(self, given: Input) -> Tokens:
        prompt, completion = cast(_Text, given.prompt), cast(_Text | None, given.completion)
        if given.options.generate and completion is not None:
            tokens = self._without_template(given._replace(completion=None))
            return dataclasses.replace(tokens, warnings={ANSWER_REPLACED: ""})
        if given.options.assistant_only and completion is None:
            raise TokenError(
                "--assistant-only (assistant_only=True) needs messages or a completion, and this "
                "is only a text. If a record also has a chat, choose that with --column."
            )
        if given.needs_tokenizer():
            return self.texts(prompt, completion, given.options)
        return Tokens.of(prompt, completion)
