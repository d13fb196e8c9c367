"""Tokenizes a text together with its completion, and finds where the completion begins."""

import functools
from typing import Any

from vllm_logits.tokens.inputs import Options, TokenError, Tokens
from vllm_logits.vocabulary import Vocabulary

# Spaces that end a prompt belong to its completion. Most tokenizers join a space to the word after
# it but not to a digit, so otherwise only some choices would pay for the space.
SPACES = " \t"
_LOOK_BACK_TOKENS = 8  # Decoding starts this far back, so as not to start in the last character.
_MAX_CHARACTER_BYTES = 4
_MAX_CACHED_CHARACTERS = 1 << 18  # Longer prompts are not cached, to bound a server's memory.


class TextEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.vocabulary = tokenizer, Vocabulary(tokenizer)
        # Encoding a sample shows the special tokens that go before a text, and those after it.
        plain, whole = (self._encode("a", special_tokens) for special_tokens in (False, True))
        first = whole.index(plain[0])
        self._prefix, self._suffix = whole[:first], whole[first + len(plain) :]
        self._adds_space = self.vocabulary.spell(plain).startswith(b" ")
        # Mistral's own tokenizers would encode a literal "<s>" as ordinary text, and not as BOS.
        bos = self.vocabulary.spell(self._prefix).decode()
        self._literal_bos = bos if self._encode(bos, False)[:1] != self._prefix[:1] else ""
        # The choices of one question share a prompt, and usually arrive one after another.
        self._cached_context = functools.lru_cache(maxsize=16)(self.plain)

    def __call__(
        self, prompt: str | list[int], completion: str | list[int] | None, options: Options
    ) -> Tokens:
        """Encodes a pair of which at least one is a text. The other may be ids."""
        if isinstance(prompt, str) and completion is None:
            return Tokens.of(self._alone(prompt, options))
        context, targets = self.split(prompt, completion or "", options.special_tokens)
        if options.add_eos and isinstance(completion, str) and targets:
            targets = self._with_eos(targets)
        return Tokens.of(context, targets)

    def split(
        self, prompt: str | list[int], completion: str | list[int], special_tokens: bool
    ) -> tuple[list[int], list[int]]:
        """Returns the ids of the context and those of the targets. Either may be empty."""
        if isinstance(prompt, list):
            ids = self.continuation(completion) if isinstance(completion, str) else completion
            return prompt, ids
        if isinstance(completion, list) or not completion:
            context, targets = self._context(prompt), list(completion or ())
        else:
            joined = self.plain(prompt + completion)
            start = self._completion_start(self._context(prompt.rstrip(SPACES)), joined)
            context, targets = joined[:start], joined[start:]
        if not special_tokens:
            return context, targets
        if context:
            return self.with_bos(context), targets
        # The prompt is empty, so BOS is the context, even if the completion is what spells it.
        return self._prefix, self.with_bos(targets)[len(self._prefix) :]

    def plain(self, text: str) -> list[int]:
        """Returns a text's ids, without adding special tokens to those that it spells."""
        if self._literal_bos and text.startswith(self._literal_bos):
            return [*self._prefix, *self._encode(text.removeprefix(self._literal_bos), False)]
        return self._encode(text, special_tokens=False)

    def continuation(self, text: str) -> list[int]:
        """Encodes a text as if after a line break, so that the tokenizer prepends no space."""
        anchor, ids = self.plain("\n"), self.plain("\n" + text)
        return ids[len(anchor) :] if ids[: len(anchor)] == anchor else self.plain(text)

    def with_bos(self, ids: list[int]) -> list[int]:
        """Prepends the tokenizer's leading special tokens, unless the ids begin with them."""
        return ids if ids[: len(self._prefix)] == self._prefix else [*self._prefix, *ids]

    def _context(self, text: str) -> list[int]:
        return (self.plain if len(text) > _MAX_CACHED_CHARACTERS else self._cached_context)(text)

    def _alone(self, text: str, options: Options) -> list[int]:
        if options.for_retrieval and text[:1].isalnum() and not self._adds_space:
            text = f" {text}"  # A first word then has the same token as it has inside a document.
        ids = self.plain(text)
        if options.special_tokens:
            if options.for_retrieval and not self._prefix and ids[:1] != [self.start_id]:
                ids = [self.start_id, *ids]
            ids = self.with_bos(ids)
            if not options.generate and ids[len(ids) - len(self._suffix) :] != self._suffix:
                ids = [*ids, *self._suffix]
        return self._with_eos(ids) if options.add_eos else ids

    @property
    def start_id(self) -> int:
        """Returns BOS, or else EOS, to put before a text whose first token must be predicted."""
        bos = self.tokenizer.bos_token_id
        return self._eos_id if bos is None else int(bos)

    @property
    def _eos_id(self) -> int:
        if self.tokenizer.eos_token_id is None:
            raise TokenError("The tokenizer has no EOS token. Name one in tokenizer_config.json.")
        return int(self.tokenizer.eos_token_id)

    def _with_eos(self, ids: list[int]) -> list[int]:
        return ids if ids[-1:] == [self._eos_id] else [*ids, self._eos_id]

    def _completion_start(self, context: list[int], joined: list[int]) -> int:
        """Returns the index of the first token of `joined` that is not wholly in the context."""
        if joined[: len(context)] == context:
            return len(context)
        pairs = enumerate(zip(context, joined, strict=False))
        start = next((i for i, (a, b) in pairs if a != b), len(joined))
        # The completion can change how the context's end is split, as "\n\n" into "\n" and "\n".
        # Tokens that still lie within the context's text are skipped.
        first = max(0, start - _LOOK_BACK_TOKENS)
        tail = self.tokenizer.decode(context[first:], skip_special_tokens=False)
        for stop in range(start + 1, len(joined) + 1):
            text = self.tokenizer.decode(joined[first:stop], skip_special_tokens=False)
            if tail.startswith(text):
                start = stop
            elif not text.endswith("\ufffd") or stop - start >= _MAX_CHARACTER_BYTES:
                break  # U+FFFD may be a split character of the context, which later tokens end.
        return start

    def _encode(self, text: str, special_tokens: bool) -> list[int]:
        # With no limit given, transformers warns of a text that is longer than the model takes.
        unlimited = {"truncation": True, "max_length": 2**31 - 1}
        return list(self.tokenizer.encode(text, add_special_tokens=special_tokens, **unlimited))
