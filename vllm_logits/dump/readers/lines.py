"""Reads a text file line by line, and never holds more of a line than a record may have."""

import itertools
from collections.abc import Iterator
from typing import TextIO

from vllm_logits.dump.readers import items
from vllm_logits.dump.readers.items import TOO_LONG, Item, Reading


def read(text: TextIO, reading: Reading) -> Iterator[Item]:
    """Yields each line that is not blank as a record."""
    for number, line in numbered(text):
        if line is None:
            yield Item(number, None, TOO_LONG)
        elif (content := line.removesuffix("\n").lstrip("\ufeff")).strip():
            yield Item(number, content)


def numbered(text: TextIO) -> Iterator[tuple[int, str | None]]:
    """Yields each line with its number, from 1. A line that is too long is given as None."""
    for number in itertools.count(1):
        if not (line := text.readline(items.MAX_RECORD_CHARS + 1)):
            return
        fits = len(line.removesuffix("\n")) <= items.MAX_RECORD_CHARS
        yield number, line if fits else None
        while line and not fits and not line.endswith("\n"):
            line = text.readline(1 << 20)
