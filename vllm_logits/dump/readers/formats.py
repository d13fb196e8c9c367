"""Reads one file as items, in bounded memory, however it was saved."""

import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from vllm_logits.dump.readers import arrow, compression, items, tables
from vllm_logits.dump.readers.items import (
    TOO_LONG,
    InputError,
    Item,
    Parsed,
    Reading,
    Records,
    Unreadable,
)
from vllm_logits.dump.readers.json_values import JsonValues

KINDS = ("jsonl", "json", *arrow.KINDS, *tables.KINDS, "txt")
_ALIASES = {"ndjson": "jsonl", "text": "txt", "tab": "tsv", "pq": "parquet"}
_ALIASES |= dict.fromkeys(("feather", "ipc"), "arrow")
_SAMPLE_BYTES = 4096


def kind_of(file: Path) -> str | None:
    suffix = (
        (file.with_suffix("") if file.suffix.lower() in compression.CODECS else file)
        .suffix[1:]
        .lower()
    )
    suffix = _ALIASES.get(suffix, suffix)
    return suffix if suffix in KINDS else None


def read(file: Path, kind: str, reading: Reading) -> Iterator[Item]:
    line, size = 0, file.stat().st_size
    try:
        with file.open("rb") as raw, compression.decompressed(raw, file) as content:
            for line, value, problem, warnings, share in _parse(content, kind, reading):
                offset = raw.tell() if share is None else int(share * size)
                yield Item(str(file), line, offset, value, problem, warnings or {})
    except Unreadable as error:
        raise InputError(f"{file}, line {error.args[0]}: {error.args[1]}.") from None
    except Exception as error:  # each decompressor has its own
        hint = " Name its encoding with --encoding." * isinstance(error, UnicodeError)
        cause = f"it cannot be read ({error}).{hint}"
        raise InputError(f"{file}, after line {line}: {cause}") from error


def _parse(content: Any, kind: str, reading: Reading) -> Records:
    if kind in arrow.KINDS:
        yield from arrow.read(content, kind, reading)
        return
    # Bytes that do not decode become lone surrogates, for which their own record is refused.
    encoding, newline = reading.encoding or _encoding(content), "" if kind in tables.KINDS else None
    text = io.TextIOWrapper(content, encoding, "surrogateescape", newline)
    if kind in tables.KINDS:
        yield from tables.read(_whole_lines(text), kind, reading.columns)
    elif kind == "json":
        yield from map(_unwrapped, JsonValues(text))
    else:
        for number, line in _lines(text):
            if line is None:
                yield Parsed(number, None, TOO_LONG)
            elif (own := line.removesuffix("\n").lstrip("\ufeff")).strip():
                yield Parsed(number, own) if kind == "txt" else _json_line(number, own)


def _encoding(content: Any) -> str:
    """Only Unicode is told apart: code pages look alike, and a wrong one would change tokens."""
    sample = content.peek(_SAMPLE_BYTES)[:_SAMPLE_BYTES]
    encoding = json.detect_encoding(sample)
    # Each line break of UTF-16 shows a NUL when read as UTF-8, and U+0A00 when read backwards.
    text = sample.decode(encoding, "ignore")
    if text.count("\0") + text.count("\u0a00") >= max(1, text.count("\n")):
        raise Unreadable(1, "its encoding is unclear. Name it, as in --encoding utf-16-le")
    return encoding


def _lines(text: TextIO) -> Iterator[tuple[int, str | None]]:
    """None for a line that is too long."""
    for number in itertools.count(1):
        if not (line := text.readline(items.MAX_RECORD_CHARS + 1)):
            return
        fits = len(line.removesuffix("\n")) <= items.MAX_RECORD_CHARS
        yield number, line if fits else None
        while line and not fits and not line.endswith("\n"):
            line = text.readline(1 << 20)


def _whole_lines(text: TextIO) -> Iterator[str]:
    for number, line in _lines(text):
        if line is None:
            raise Unreadable(number, TOO_LONG)
        yield line.removeprefix("\ufeff") if number == 1 else line


def _json_line(number: int, line: str) -> Parsed:
    try:
        return _unwrapped(Parsed(number, json.loads(line, strict=False)))
    except (ValueError, RecursionError) as error:
        cause = str(error)
        if isinstance(error, json.JSONDecodeError):
            cause = f"{error.msg} at column {error.colno}"
        problem = f"it is not JSON ({cause}). If records span lines, give --format json"
        return Parsed(number, line, problem)


def _unwrapped(record: Parsed) -> Parsed:
    """Reads a record that was encoded twice, and so is a string of JSON."""
    value = items.parsed_cell(record.value)
    if value is record.value:
        return record
    if isinstance(value, dict):
        return record._replace(value=value)
    problem = (
        'it is a string that holds a JSON list. Write it as {"text": ...} or {"messages": ...}'
    )
    return record._replace(problem=problem)
