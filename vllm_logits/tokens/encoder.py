"""The entry point that turns any input into its tokens."""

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


@dataclasses.dataclass(eq=False)
class Encoder:
    """Tokenizes inputs for one model, on one thread at a time.

    Attributes:
        get_tokenizer: It is not called for inputs of ids, since an engine may have no tokenizer.
        new_renderer: It is called for the first chat, and builds what runs the chat template.
        placeholders: These ids stand for images, video and audio, and are refused.
    """

    get_tokenizer: Callable[[], Any]
    new_renderer: Callable[[], Renderer] | None = None
    placeholders: list[int] = dataclasses.field(default_factory=list)

    def __call__(self, given: Input) -> Tokens:
        tokens = self._chats(given) if given.is_chat() else self._without_template(given)
        media.check_no_placeholder(tokens.ids, self.placeholders)
        return tokens

    def for_another_thread(self) -> "Encoder":
        """Returns an encoder with caches and a renderer of its own.

        The tokenizer is shared. That is safe, as vLLM itself uses it from several threads.
        """
        return dataclasses.replace(self)

    @functools.cached_property
    def texts(self) -> TextEncoder:
        return TextEncoder(self.get_tokenizer())

    @functools.cached_property
    def _chats(self) -> ChatEncoder:
        assert self.new_renderer is not None
        return ChatEncoder(Template(self.texts, self.new_renderer()))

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
