"""Reads one file as items, in bounded memory, however it was saved."""

import io
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from vllm_logits.dump import arrow, items, tables
from vllm_logits.dump.items import TOO_LONG, InputError, Item, Parsed, Records, Unreadable
from vllm_logits.dump.json_values import JsonValues

KINDS = ("jsonl", "json", *arrow.KINDS, *tables.KINDS, "txt")
_ALIASES = {"ndjson": "jsonl", "text": "txt", "tab": "tsv", "pq": "parquet"}
_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bz2"}
_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class Reading:
    """How to read each file.

    Attributes:
        columns: The fields that can hold a record's content.
        others: The other fields that matter.
    """

    columns: list[str]
    others: list[str]
    encoding: str | None = None


def kind_of(file: Path) -> str | None:
    suffix = (file.with_suffix("") if file.suffix.lower() in _CODECS else file).suffix[1:].lower()
    suffix = _ALIASES.get(suffix, suffix)
    return suffix if suffix in KINDS else None


def read(file: Path, kind: str, reading: Reading) -> Iterator[Item]:
    line, size = 0, file.stat().st_size
    try:
        with file.open("rb") as raw, _decompressed(raw, file) as content:
            for line, value, problem, warnings, share in _parse(content, kind, reading):
                offset = raw.tell() if share is None else int(share * size)
                yield Item(str(file), line, offset, value, problem, warnings or {})
    except Unreadable as error:
        raise InputError(f"{file}, line {error.args[0]}: {error.args[1]}.") from None
    except Exception as error:  # each decompressor has its own
        hint = " Name its encoding with --encoding." * isinstance(error, UnicodeError)
        cause = f"it cannot be read ({error}).{hint}"
        raise InputError(f"{file}, after line {line}: {cause}") from error


def _decompressed(raw: io.BufferedReader, file: Path) -> Any:
    from fsspec.compression import compr

    codec = _CODECS.get(file.suffix.lower())
    # Browsers gzip and gunzip files without renaming them, so for gzip the content decides.
    if (is_gzip := raw.peek(2)[:2] == b"\x1f\x8b") or codec == "gzip":
        codec = "gzip" if is_gzip else None
    return compr[codec](raw, mode="rb")


def _parse(content: Any, kind: str, reading: Reading) -> Records:
    if kind in arrow.KINDS:
        yield from arrow.read(content, kind, reading.columns, reading.others)
        return
    # Bytes that do not decode become lone surrogates, for which their own record is refused.
    encoding, newline = reading.encoding or _encoding(content), "" if kind in tables.KINDS else None
    text = io.TextIOWrapper(content, encoding, "surrogateescape", newline)
    if kind in tables.KINDS:
        yield from tables.read(_whole_lines(text), kind, reading.columns)
    elif kind == "json":
        yield from JsonValues(text)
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
        return Parsed(number, json.loads(line, strict=False))
    except (ValueError, RecursionError) as error:
        cause = str(error)
        if isinstance(error, json.JSONDecodeError):
            cause = f"{error.msg} at column {error.colno}"
        problem = f"it is not JSON ({cause}). If records span lines, give --format json"
        return Parsed(number, line, problem)
