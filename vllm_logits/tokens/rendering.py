"""Renders a chat as both bytes and ids, since markers are found in bytes but targets are tokens."""

import bisect
import functools
import itertools
from typing import NamedTuple

import msgspec

from vllm_logits.tokens.inputs import Message, Options, Renderer
from vllm_logits.tokens.texts import TextEncoder

_LARGE_CHAT_BYTES = 64 << 10  # Few chats above this size are cached, to bound a server's memory.


class Rendering(NamedTuple):
    """`text` is the UTF-8 that the ids stand for, and `ends[i]` is where token i ends in it."""

    ids: list[int]
    text: bytes
    ends: list[int]

    def token_at(self, offset: int) -> int:
        """Returns the index of the token that holds this byte."""
        return bisect.bisect_right(self.ends, offset)


class Template:
    """A model's chat template together with its tokenizer."""

    def __init__(self, texts: TextEncoder, renderer: Renderer) -> None:
        self.renderer, self.vocabulary, self._texts = renderer, texts.vocabulary, texts
        self._small_chats = functools.lru_cache(maxsize=256)(self._text_from_json)
        self._large_chats = functools.lru_cache(maxsize=16)(self._text_from_json)

    def ids(self, messages: list[Message], options: Options) -> list[int]:
        ids = self.renderer.render(messages, options)
        return self._texts.with_bos(ids) if options.add_special_tokens else ids

    def text(self, messages: list[Message], options: Options) -> bytes:
        return self.vocabulary.spell(self.ids(messages, options))

    def cached_text(self, messages: list[Message], options: Options) -> bytes:
        """Returns `text` from a cache, whose key is JSON because messages are not hashable."""
        key = msgspec.json.encode((messages, options))
        return (self._large_chats if len(key) > _LARGE_CHAT_BYTES else self._small_chats)(key)

    def render(self, messages: list[Message], options: Options) -> Rendering:
        ids = self.ids(messages, options)
        pieces = list(map(self.vocabulary.bytes_of, ids))
        return Rendering(ids, b"".join(pieces), list(itertools.accumulate(map(len, pieces))))

    def ids_before(self, rendering: Rendering, offset: int) -> list[int]:
        """Returns the ids of the text before `offset`. A token that spans it is encoded again."""
        count = rendering.token_at(offset)
        starts = [0, *rendering.ends[:count]]
        while starts[count] < offset and rendering.text[starts[count]] & 0xC0 == 0x80:
            count -= 1  # This token begins inside a UTF-8 character, so the cut must come earlier.
        rest = rendering.text[starts[count] : offset].decode()
        return rendering.ids[:count] + (self._texts.continuation(rest) if rest else [])

    def _text_from_json(self, key: bytes) -> bytes:
        return self.text(*msgspec.json.decode(key, type=tuple[list[Message], Options]))
