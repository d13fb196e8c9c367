"""Tokenizes a prompt together with its completion, and finds where the completion begins."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_logits.checks import OptionError
from vllm_logits.request.arrays import read_id_list
from vllm_logits.scoring.inputs import Chat, Completion, Prompt

_LOOK_BACK = 8  # tokens; enough to begin decoding before the character at the boundary
_MOST_CHARACTER_BYTES = 4


class Tokens(NamedTuple):
    """`start` is the position of the completion's first token, if there is a completion."""

    ids: NDArray[np.int32]
    start: int | None


def of_ids(prompt: Any, completion: Any) -> Tokens:
    ids = _checked(prompt, "prompt")
    if completion is None:
        return Tokens(ids, None)
    return Tokens(np.append(ids, _checked(completion, "completion")), len(ids))


def completion_start(context: list[int], joined: list[int], tokenizer: Any) -> int:
    """The first token of `joined` that does not lie wholly in the context."""
    if joined[: len(context)] == context:
        return len(context)
    pairs = enumerate(zip(context, joined, strict=False))
    start = next((i for i, (a, b) in pairs if a != b), len(joined))
    # The completion can change how the context's end is split, as "\n\n" into "\n" and "\n".
    # Tokens that still lie within the context's text are skipped.
    first = max(0, start - _LOOK_BACK)
    tail = tokenizer.decode(context[first:], skip_special_tokens=False)
    for stop in range(start + 1, len(joined) + 1):
        text = tokenizer.decode(joined[first:stop], skip_special_tokens=False)
        if tail.startswith(text):
            start = stop
        elif not text.endswith("\ufffd") or stop - start >= _MOST_CHARACTER_BYTES:
            break  # else the token may end inside a character of the context
    return start


class PairEncoder:
    """Encodes the pairs of one call.

    Attributes:
        rendered: Each conversation's ids, up to where the assistant begins. The caller fills it.
    """

    def __init__(self, get_tokenizer: Callable[[], Any], model_type: str | None = None) -> None:
        self._model_type = model_type
        self.rendered: dict[Chat, list[int]] = {}
        self._get_tokenizer = get_tokenizer  # an engine that is given only ids may have none
        # The choices of one question usually follow each other.
        self._context = functools.lru_cache(maxsize=16)(self._encode_context)

    def encode(self, prompt: Prompt, completion: Completion | None) -> Tokens:
        if completion is None:
            if isinstance(prompt, str):
                return of_ids(self._encode(prompt, special=True), None)
            return of_ids(self.rendered[prompt] if isinstance(prompt, Chat) else prompt, None)
        if isinstance(prompt, Chat) and self._model_type == "gpt_oss":
            raise OptionError(
                "The completion",
                "cannot follow messages on gpt-oss, whose replies begin by naming a channel. "
                "Render the chat up to the final channel's message, and give that as the prompt.",
            )
        text, context = (None, prompt) if isinstance(prompt, list) else self._context(prompt)
        if text is not None and isinstance(completion, str):
            special = isinstance(prompt, str)  # a template has written its own
            ids = self._strip_appended_specials(self._encode(text + completion, special), special)
            start = completion_start(context, ids, self._get_tokenizer())
            context, completion = ids[:start], ids[start:]
        elif isinstance(completion, str):
            completion = self._encode_continuation(completion)
        if not completion:
            raise OptionError("The completion", "has no tokens, so there is nothing to score.")
        if not context:
            raise OptionError(
                "The completion",
                "begins in the first token, which nothing predicts. Give a longer prompt, or the "
                "model's end-of-text token as the prompt.",
            )
        return of_ids(context, completion)

    def _encode_context(self, prompt: str | Chat) -> tuple[str | None, list[int]]:
        """Its text and its ids. The text is None if encoding it would not give these ids."""
        if isinstance(prompt, str):
            return prompt, self._strip_appended_specials(
                self._encode(prompt, special=True), special=True
            )
        text = self._decode(ids := self.rendered[prompt])
        return text if self._encode(text, special=False) == ids else None, ids

    def _encode_continuation(self, text: str) -> list[int]:
        """Some tokenizers put a space before a text, so it is encoded after a line break."""
        anchor, ids = self._encode("\n", False), self._encode("\n" + text, False)
        return ids[len(anchor) :] if ids[: len(anchor)] == anchor else self._encode(text, False)

    def _strip_appended_specials(self, ids: list[int], special: bool) -> list[int]:
        return ids[: len(ids) - self._num_appended] if special else ids

    @functools.cached_property
    def _num_appended(self) -> int:
        """How many special tokens the tokenizer puts after a text."""
        return self._encode("a", True)[::-1].index(self._encode("a", False)[-1])

    def _encode(self, text: str, special: bool) -> list[int]:
        # With no limit given, transformers warns of a text that is longer than the model takes.
        unlimited = {"truncation": True, "max_length": 2**31 - 1}
        return list(self._get_tokenizer().encode(text, add_special_tokens=special, **unlimited))

    def _decode(self, ids: list[int]) -> str:
        return str(self._get_tokenizer().decode(ids, skip_special_tokens=False))


def _checked(ids: Any, name: str) -> NDArray[np.int32]:
    if not len(ids):
        raise OptionError(f"The {name}", "has no tokens, so there is nothing to score.")
    try:
        return read_id_list(ids)
    except OptionError as error:
        raise OptionError(name + error.option, error.problem) from None
