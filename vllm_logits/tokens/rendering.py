"""A rendered chat as both ids and bytes, since a marker is found in bytes and a target in ids."""

import bisect
import itertools
from typing import NamedTuple

from vllm_logits.tokens.inputs import Message, Options, Renderer
from vllm_logits.tokens.texts import TextEncoder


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

    def __init__(self, renderer: Renderer, texts: TextEncoder) -> None:
        self.renderer, self.vocabulary, self._texts = renderer, texts.vocabulary, texts

    def ids(self, messages: list[Message], options: Options, opens_turn: bool = False) -> list[int]:
        ids = self.renderer.render(messages, options, opens_turn)
        return self._texts.with_bos(ids) if options.add_special_tokens else ids

    def text(self, messages: list[Message], options: Options, opens_turn: bool = False) -> bytes:
        return self.vocabulary.spell(self.ids(messages, options, opens_turn))

    def rendering(
        self, messages: list[Message], options: Options, opens_turn: bool = False
    ) -> Rendering:
        ids = self.ids(messages, options, opens_turn)
        pieces = list(map(self.vocabulary.bytes_of, ids))
        return Rendering(ids, b"".join(pieces), list(itertools.accumulate(map(len, pieces))))

    def ids_before(self, rendering: Rendering, offset: int) -> list[int]:
        """Returns the ids of the text up to `offset`. A token that spans it is encoded anew."""
        count = rendering.token_at(offset)
        starts = [0, *rendering.ends[:count]]
        while starts[count] < offset and rendering.text[starts[count]] & 0xC0 == 0x80:
            count -= 1  # This token begins inside a character.
        rest = rendering.text[starts[count] : offset].decode()
        return rendering.ids[:count] + (self._texts.continuation(rest) if rest else [])
