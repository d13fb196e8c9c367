"""Reads the records of JSON and JSON Lines files, one at a time.

We do not use ijson to stream JSON. It would refuse NaN and raw line breaks, which Python and
editors write, and it would silently turn half a surrogate pair into "?".
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from vllm_logits.dump.readers import items, lines
from vllm_logits.dump.readers.items import TOO_LONG, Item, ParseError, Reading

_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_DECODER = json.JSONDecoder(strict=False)


def read(text: TextIO, reading: Reading) -> Iterator[Item]:
    """Yields the elements of one JSON array, or JSON values that simply follow each other."""
    scanner = _Scanner(text)
    in_array = scanner.take("[")
    while scanner.peek() not in ("", "]"):
        yield _record(scanner.line, scanner.value())
        if in_array and not scanner.take(",") and scanner.peek() not in ("", "]"):
            raise ParseError(scanner.line, "a comma is missing between two records")
    if in_array != scanner.take("]") or scanner.peek():
        raise ParseError(scanner.line, "the JSON array is cut short, or text follows it")


def read_lines(text: TextIO, reading: Reading) -> Iterator[Item]:
    for line in lines.read(text, reading):
        try:
            yield line if line.problem else _record(line.line, _DECODER.decode(line.value))
        except (ValueError, RecursionError) as error:
            cause = str(error)
            if isinstance(error, json.JSONDecodeError):
                cause = f"{error.msg} at column {error.colno}"
            problem = f"it is not JSON ({cause}). If records span lines, give --format json"
            yield Item(line.line, line.value, problem)


def _record(line: int, value: Any) -> Item:
    """Makes a record of a JSON value. A record that was encoded twice is decoded once more."""
    if isinstance(inner := items.parse_if_json(value), list) and inner is not value:
        hint = 'Write it as {"text": ...} or {"messages": ...}'
        return Item(line, value, f"it is a string that holds a JSON list. {hint}")
    return Item(line, inner)


class _Scanner:
    """Reads JSON from a stream, through a buffer that grows only until it holds one value."""

    def __init__(self, text: TextIO) -> None:
        self._text, self._buffer, self._at, self.line = text, "", 0, 1

    def peek(self) -> str:
        """Skips white space, and returns the next character, or "" at the end."""
        while True:
            found = _NOT_SPACE.search(self._buffer, self._at)
            self._advance(found.start() if found else len(self._buffer))
            if found or not self._fill():
                return found[0] if found else ""

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
                # A number at the end of the buffer may have more digits in the stream.
                if end < len(self._buffer) or not self._fill():
                    self._advance(end)
                    return value
            except RecursionError:
                raise ParseError(self.line, "the record is nested too deeply") from None
            except json.JSONDecodeError as error:
                line = self.line + self._buffer.count("\n", self._at, error.pos)
                if len(self._buffer) - self._at > items.MAX_RECORD_CHARS:
                    raise ParseError(line, f"it is not JSON ({error.msg}), or {TOO_LONG}") from None
                if not self._fill():
                    raise ParseError(line, f"it is not JSON ({error.msg})") from None

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        if more := self._text.read(max(1 << 16, len(self._buffer) - self._at)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
