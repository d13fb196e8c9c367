"""Streams the records of a JSON file.

ijson would refuse NaN and raw line breaks, which Python and editors write, and would silently turn
half a surrogate pair into "?".
"""

import json
import re
from typing import Any, TextIO

from vllm_logits.dump.readers.items import MAX_RECORD_CHARS, TOO_LONG, Parsed, Records, Unreadable

_SPACE = re.compile(r"[\s\ufeff]*")


class JsonValues:
    """The items of one array, or values that simply follow each other."""

    def __init__(self, text: TextIO) -> None:
        self._text, self._buffer, self._at, self._line = text, "", 0, 1

    def __iter__(self) -> Records:
        in_array = self._take("[")
        while self._peek() not in ("", "]"):
            yield Parsed(self._line, self._value())
            if in_array and not self._take(",") and self._peek() not in ("", "]"):
                raise Unreadable(self._line, "a comma is missing between two records")
        if in_array != self._take("]") or self._peek():
            raise Unreadable(self._line, "the JSON array is cut short, or text follows it")

    def _peek(self) -> str:
        """Skips white space, and returns the next character."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _value(self) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder(strict=False).raw_decode(self._buffer, self._at)
                if end < len(self._buffer) or not self._fill():  # a number may go on
                    self._advance(end)
                    return value
            except RecursionError:
                raise Unreadable(self._line, "the record is nested too deeply") from None
            except json.JSONDecodeError as error:
                line = self._line + self._buffer.count("\n", self._at, error.pos)
                if len(self._buffer) - self._at > MAX_RECORD_CHARS:
                    raise Unreadable(line, f"it is not JSON ({error.msg}), or {TOO_LONG}") from None
                if not self._fill():
                    raise Unreadable(line, f"it is not JSON ({error.msg})") from None

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        if more := self._text.read(max(1 << 16, len(self._buffer) - self._at)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
