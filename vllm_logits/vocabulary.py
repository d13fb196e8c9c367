"""Maps token ids to their bytes, for byte-level BPE, SentencePiece and tekken tokenizers."""

import contextlib
import functools
import re
from collections.abc import Iterable
from typing import Any

# Byte-level BPE writes a printable byte as itself, and the others, in order, from U+0100 on.
_PRINTABLE = [byte for byte in range(33, 256) if chr(byte).isprintable()]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    """Decodes single tokens. `tokenizer.decode` would drop spaces and garble partial characters."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._size = tokenizer, len(tokenizer)
        sample = tokenizer.encode("a b", add_special_tokens=False)
        entries = "".join(map(str, tokenizer.convert_ids_to_tokens(sample)))
        self._is_byte_level, self._is_sentencepiece = "Ġ" in entries, "▁" in entries
        self.bytes_of = functools.cache(self._bytes_of)
        self.is_special = functools.cache(self._is_special)

    def spell(self, ids: Iterable[int]) -> bytes:
        """Returns the UTF-8 that the tokens stand for, special ones included."""
        return b"".join(map(self.bytes_of, ids))

    def label(self, token_id: int) -> str:
        """Returns a token's text, or its vocabulary entry if it is only a part of a character."""
        if token_id >= self._size:
            return f"<id {token_id}>"
        try:
            return self.bytes_of(token_id).decode()
        except UnicodeDecodeError:
            entry = self._entry(token_id)
            return entry if isinstance(entry, str) else "".join(f"<0x{x:02X}>" for x in entry)

    def _entry(self, token_id: int) -> str | bytes:
        # A model's head may have more rows than its tokenizer has tokens.
        entries = self._tokenizer.convert_ids_to_tokens([token_id]) if token_id < self._size else []
        entry = next(filter(None, entries), "")
        # The wrappers of tekken in transformers and vLLM 0.31 give U+FFFD for a partial character.
        if "\ufffd" in str(entry):
            with contextlib.suppress(AttributeError):
                tekken = self._tokenizer.tokenizer
                if hasattr(tekken, "instruct_tokenizer"):
                    tekken = tekken.instruct_tokenizer.tokenizer
                return tekken.id_to_byte_piece(token_id)
        return entry

    def _bytes_of(self, token_id: int) -> bytes:
        if isinstance(entry := self._entry(token_id), bytes):
            return entry
        if self._is_byte_level and _BYTE_OF.keys() >= set(entry):
            return bytes(map(_BYTE_OF.__getitem__, entry))
        if not self._is_sentencepiece:
            return entry.encode()
        byte = _BYTE_FALLBACK.fullmatch(entry)
        return bytes.fromhex(byte[1]) if byte else entry.replace("▁", " ").encode()

    def _is_special(self, token_id: int) -> bool:
        is_skipped = not self._tokenizer.decode([token_id], skip_special_tokens=True)
        return is_skipped and bool(self.bytes_of(token_id).strip())
