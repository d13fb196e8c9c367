"""The inputs and the results of tokenizing, and their JSON forms on a server's tokenize route."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, TypeGuard

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from vllm_logits.checks import OptionError, is_integer, refuse
from vllm_logits.request.id_lists import read_id_list

Message = dict[str, Any]
Content = str | list[int] | list[Message]
# Warnings map the text of each harmless oddity of an input to a detail, or to "".
Warnings = dict[str, str]
NO_TOKENS = "The {} has no tokens, so there is nothing to score."


class TokenError(ValueError):
    """An input cannot be tokenized with certainty. The message says what to change."""


class Options(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Everything that decides an input's tokens, besides its prompt and its completion."""

    special_tokens: bool = True  # A text gets the tokenizer's special tokens, such as BOS.
    add_eos: bool = False  # A text or a text completion is followed by the token that ends it.
    generate: bool = False  # The model will answer, so any answer in the input is removed.
    for_retrieval: bool = False  # A text gets BOS and a space, so that its first word has a row.
    assistant_only: bool = False  # Only the assistant's turns are targets.
    allow_dropped: bool = False  # A part that the template drops gives a warning, not an error.
    chat_template: str | None = None  # This Jinja template replaces the model's.
    date: str | None = None  # The template gets this date, as YYYY-MM-DD, in place of today's.
    template_kwargs: dict[str, Any] = {}  # The template gets these variables.
    # The rest are the fields of vLLM's chat route that have the same names.
    tools: list[Any] = []
    documents: list[dict[str, Any]] = []
    reasoning_effort: str | None = None
    response_format: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None  # None adds it unless the assistant spoke last.
    continue_final_message: bool = False
    add_special_tokens: bool = False

    def replace(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)

    @classmethod
    def read(cls, given: Any) -> Self:
        """Validates options that came from a user or over the network."""
        try:
            return msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            raise TokenError(f"An option is wrong: {error}.".replace("$.", "")) from None


class Input(NamedTuple):
    """A prompt and a completion are each a text, a list of token ids or a list of messages."""

    prompt: Content
    completion: Content | None = None
    options: Options = Options()

    def needs_tokenizer(self) -> bool:
        return not is_ids(self.prompt) or not (self.completion is None or is_ids(self.completion))

    def is_chat(self) -> bool:
        return is_messages(self.prompt) or is_messages(self.completion)

    def to_json(self) -> list[Any]:
        return [self.prompt, self.completion, msgspec.to_builtins(self.options)]

    @classmethod
    def read(cls, prompt: Any, completion: Any = None, options: Any = None) -> Self:
        """Validates and rebuilds an input from the three items that `to_json` returns."""
        return cls(
            read_content(prompt, "A prompt"),
            None if completion is None else read_content(completion, "A completion"),
            Options.read(options or {}),
        )


@dataclass(frozen=True)
class Tokens:
    """An input's ids, `[T]`, and a `[T]` mask of its targets. With no mask, all get a row."""

    ids: NDArray[np.int32]
    is_target: NDArray[np.bool_] | None = None
    warnings: Warnings = field(default_factory=dict)

    @classmethod
    def of(cls, prompt: Any, completion: Any = None) -> Self:
        """Validates and joins two lists of ids. The completion's ids are the targets."""
        if completion is None:
            return cls(_checked_ids(prompt, "prompt"))
        targets = _checked_ids(completion, "completion")
        if not len(prompt):
            raise TokenError(
                "The completion begins in the first token, which nothing predicts. Give a longer "
                "prompt, or the model's end-of-text token as the prompt."
            )
        ids = np.append(_checked_ids(prompt, "prompt"), targets)
        return cls(ids, np.arange(len(ids)) >= len(prompt))

    def to_json(self) -> dict[str, Any]:
        """Returns JSON in which the tokens from `start` on are targets, unless `skipped`."""
        start, skipped = None, []
        if self.is_target is not None:
            start = int(self.is_target.argmax())
            skipped = (start + np.flatnonzero(~self.is_target[start:])).tolist()
        targets = {"start": start, "skipped": skipped}
        return {"token_ids": self.ids.tolist(), "warnings": self.warnings} | targets

    @classmethod
    def read(cls, given: dict[str, Any]) -> Self:
        ids, is_target = _checked_ids(given["token_ids"], "prompt"), None
        if given["start"] is not None:
            is_target = np.arange(len(ids)) >= given["start"]
            is_target[given["skipped"]] = False
        return cls(ids, is_target, given["warnings"])


class Renderer(Protocol):
    """Runs a model's chat template. `plugin/frontend/chat_renderer.py` does so with vLLM."""

    @property
    def stop_ids(self) -> frozenset[int]:
        """Returns the ids of the tokens at which the model stops generating."""

    def render(self, messages: list[Message], options: Options) -> list[int]:
        """Returns the chat's ids, with the generation prompt if `options` asks to add it."""

    def variables(self, options: Options) -> frozenset[str] | None:
        """Returns the variable names that the template may read, or None if they are unknown."""


def is_messages(content: Any) -> TypeGuard[list[Message]]:
    return isinstance(content, list) and bool(content) and isinstance(content[0], dict)


def is_ids(content: Any) -> TypeGuard[list[int]]:
    return isinstance(content, list) and not is_messages(content)


def read_content(given: Any, name: str) -> Content:
    """Validates a prompt or a completion as far as is possible without a tokenizer."""
    is_list = isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.ndim)
    if is_list and len(given) and isinstance(given[0], Mapping):
        return as_plain_data(given, name)
    return read_text(given, name, "a text, a list of one or more token ids, or messages")


def read_text(given: Any, name: str, expected: str) -> str | list[int]:
    """Validates a text or a list of ids. Only the first id is checked here, and the rest on use."""
    value = given.tolist() if isinstance(given, np.ndarray | torch.Tensor) else given
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise OptionError(name, f"is not valid Unicode ({error}). Decode it again.") from None
        return value
    if not isinstance(value, list | tuple | range) or not value or not is_integer(value[0]):
        refuse(name, expected, given)
    return list(value)


def as_plain_data(given: Any, name: str) -> Any:
    """Returns a copy made through JSON, so that an engine and a server see the same values."""

    def converted(value: Any) -> Any:  # pandas reads Parquet's lists as NumPy arrays.
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else dict(value)

    try:
        return msgspec.json.decode(msgspec.json.encode(given, enc_hook=converted))
    except (TypeError, ValueError) as error:
        raise OptionError(name, f"holds what JSON cannot ({error}).") from None


def _checked_ids(ids: Any, name: str) -> NDArray[np.int32]:
    if not len(ids):
        raise TokenError(NO_TOKENS.format(name))
    try:
        return read_id_list(ids)
    except OptionError as error:
        raise TokenError(f"{name}{error}") from None
