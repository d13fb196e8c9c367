"""Tokenizes a text together with its completion, and finds where the completion begins."""

import functools
from typing import Any

from vllm_logits.tokens.inputs import Options, TokenError, Tokens
from vllm_logits.vocabulary import Vocabulary

# Spaces that end a prompt belong to its completion. Most tokenizers join a space to the word after
# it but not to a digit, so otherwise only some choices would pay for the space.
SPACES = " \t"
_LOOK_BACK = 8  # tokens; enough to begin decoding before the character at the boundary
_MOST_CHARACTER_BYTES = 4
_MOST_CACHED_CHARACTERS = 1 << 18  # of one context, so that a server's cache stays small


class TextEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.vocabulary = tokenizer, Vocabulary(tokenizer)
        # The special tokens that the tokenizer puts before a text, and those that it puts after.
        plain, whole = (self._encode("a", special_tokens) for special_tokens in (False, True))
        first = whole.index(plain[0])
        self._before, self._after = whole[:first], whole[first + len(plain) :]
        self._adds_space = self.vocabulary.spell(plain).startswith(b" ")
        # Mistral's own tokenizers read no special token in a text, and would spell BOS out.
        bos = self.vocabulary.spell(self._before).decode()
        self._unread_bos = bos if self._encode(bos, False)[:1] != self._before[:1] else ""
        # The choices of one question usually follow each other.
        self._cached_context = functools.lru_cache(maxsize=16)(self.plain)

    def __call__(
        self, prompt: str | list[int], completion: str | list[int] | None, options: Options
    ) -> Tokens:
        """Takes a pair of which at least one is a text."""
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
        # After an empty prompt, it may be the completion that spells BOS.
        return self._before, self.with_bos(targets)[len(self._before) :]

    def plain(self, text: str) -> list[int]:
        """Returns a text's ids, with no special token but those that it spells."""
        if self._unread_bos and text.startswith(self._unread_bos):
            return [*self._before, *self._encode(text.removeprefix(self._unread_bos), False)]
        return self._encode(text, special_tokens=False)

    def continuation(self, text: str) -> list[int]:
        """Some tokenizers put a space before a text, so this encodes it after a line break."""
        anchor, ids = self.plain("\n"), self.plain("\n" + text)
        return ids[len(anchor) :] if ids[: len(anchor)] == anchor else self.plain(text)

    def with_bos(self, ids: list[int]) -> list[int]:
        """Adds what the tokenizer puts before a text, unless the text has spelled that itself."""
        return ids if ids[: len(self._before)] == self._before else [*self._before, *ids]

    def _context(self, text: str) -> list[int]:
        return (self.plain if len(text) > _MOST_CACHED_CHARACTERS else self._cached_context)(text)

    def _alone(self, text: str, options: Options) -> list[int]:
        if options.for_retrieval and text[:1].isalnum() and not self._adds_space:
            text = f" {text}"  # A first word then has the same token as it has inside a document.
        ids = self.plain(text)
        if options.special_tokens:
            if options.for_retrieval and not self._before and ids[:1] != [self.start_id]:
                ids = [self.start_id, *ids]
            ids = self.with_bos(ids)
            if not options.generate and ids[len(ids) - len(self._after) :] != self._after:
                ids = [*ids, *self._after]
        return self._with_eos(ids) if options.add_eos else ids

    @property
    def start_id(self) -> int:
        """A token to stand before a text, where the first token needs something to predict it."""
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
        """Returns the first token of `joined` that does not lie wholly in the context."""
        if joined[: len(context)] == context:
            return len(context)
        pairs = enumerate(zip(context, joined, strict=False))
        start = next((i for i, (a, b) in pairs if a != b), len(joined))
        # The completion can change how the context's end is split, as "\n\n" into "\n" and "\n".
        # Tokens that still lie within the context's text are skipped.
        first = max(0, start - _LOOK_BACK)
        tail = self.tokenizer.decode(context[first:], skip_special_tokens=False)
        for stop in range(start + 1, len(joined) + 1):
            text = self.tokenizer.decode(joined[first:stop], skip_special_tokens=False)
            if tail.startswith(text):
                start = stop
            elif not text.endswith("\ufffd") or stop - start >= _MOST_CHARACTER_BYTES:
                break  # Otherwise the token may end inside a character of the context.
        return start

    def _encode(self, text: str, special_tokens: bool) -> list[int]:
        # With no limit given, transformers warns of a text that is longer than the model takes.
        unlimited = {"truncation": True, "max_length": 2**31 - 1}
        return list(self.tokenizer.encode(text, add_special_tokens=special_tokens, **unlimited))
