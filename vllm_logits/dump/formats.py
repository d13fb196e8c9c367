"""Reads one file as items, in bounded memory, however it was saved."""

import codecs
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TextIO

MAX_RECORD_CHARS = 16 << 20
TOO_LONG = f"the record has more than {MAX_RECORD_CHARS:,} characters. Split it"
KINDS = ("jsonl", "json", "parquet", "csv", "tsv", "txt")
_ALIASES = {"ndjson": "jsonl", "text": "txt", "tab": "tsv", "pq": "parquet"}
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LINES_ABOVE_HEADER = 30
_SPACE = re.compile(r"[\s\ufeff]*")


class InputError(ValueError):
    """The input cannot be read any further."""


@dataclass(frozen=True)
class Item:
    """One record as the file has it. `problem` is set if it could not even be parsed."""

    file: str
    line: int
    offset: int
    value: Any
    problem: str | None = None


Parsed = Iterator[tuple[int, Any, str | None]]  # line, value, problem


def kind_of(file: Path) -> str | None:
    suffix = file.name.lower().removesuffix(".gz").rpartition(".")[2]
    suffix = _ALIASES.get(suffix, suffix)
    return suffix if suffix in KINDS else None


def normal_name(name: str) -> str:
    return name.strip("\ufeff \t\xa0").lower()


def read(file: Path, kind: str, columns: list[str]) -> Iterator[Item]:
    """`columns` are the fields that can hold a record's content."""
    line = 0
    try:
        with file.open("rb") as raw:
            content: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            if kind == "parquet":
                for line, value, share in _parquet(content, columns):
                    yield Item(str(file), line, int(share * file.stat().st_size), value)
                return
            for line, value, problem in _parse(text := _decoded(content), kind, columns):
                yield Item(str(file), line, raw.tell(), value, problem)
            text.detach()
    except _Unreadable as error:
        raise InputError(f"{file}, line {error.args[0]}: {error.args[1]}.") from None
    except (OSError, EOFError, zlib.error, ValueError) as error:
        raise InputError(f"{file}, after line {line}: it cannot be read ({error}).") from error


class _Unreadable(Exception):
    """Takes a line and a cause. The next record's start is unknown, so none can be skipped."""


def _decoded(content: Any) -> io.TextIOWrapper:
    """Bytes that are not UTF-8 become lone surrogates, for which their own record is refused."""
    start = content.peek(64)[:64]
    encoding = next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and start.count(0) > len(start) // 4:
        encoding = "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    return io.TextIOWrapper(content, encoding, "surrogateescape")


def _parse(text: TextIO, kind: str, columns: list[str]) -> Parsed:
    if kind in ("csv", "tsv"):
        yield from _table(text, "," if kind == "csv" else "\t", columns)
    elif kind == "json":
        yield from _JsonValues(text)
    else:
        for number, line in _lines(text):
            if line is None:
                yield number, None, TOO_LONG
            elif (content := line.removesuffix("\n").lstrip("\ufeff")).strip():
                value, problem = (content, None) if kind == "txt" else _json_line(content)
                yield number, value, problem


def _lines(text: TextIO) -> Iterator[tuple[int, str | None]]:
    """None for a line that is too long."""
    for number in itertools.count(1):
        if not (line := text.readline(MAX_RECORD_CHARS + 1)):
            return
        fits = len(line.removesuffix("\n")) <= MAX_RECORD_CHARS
        yield number, line if fits else None
        while line and not fits and not line.endswith("\n"):
            line = text.readline(1 << 20)


def _json_line(line: str) -> tuple[Any, str | None]:
    try:
        return json.loads(line, strict=False), None
    except (ValueError, RecursionError) as error:
        cause = (
            f"{error.msg} at column {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        return line, f"it is not JSON ({cause}). If records span lines, give --format json"


class _JsonValues:
    """The items of one array, or values that simply follow each other."""

    def __init__(self, text: TextIO) -> None:
        self._text, self._buffer, self._at, self._line = text, "", 0, 1

    def __iter__(self) -> Parsed:
        in_array = self._take("[")
        while self._peek() not in ("", "]"):
            yield self._line, self._value(), None
            if in_array and not self._take(",") and self._peek() not in ("", "]"):
                raise _Unreadable(self._line, "a comma is missing between two records")
        if in_array != self._take("]") or self._peek():
            raise _Unreadable(self._line, "the JSON array is cut short, or text follows it")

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
                raise _Unreadable(self._line, "the record is nested too deeply") from None
            except json.JSONDecodeError as error:
                line = self._line + self._buffer.count("\n", self._at, error.pos)
                if len(self._buffer) - self._at > MAX_RECORD_CHARS:
                    raise _Unreadable(
                        line, f"it is not JSON ({error.msg}), or {TOO_LONG}"
                    ) from None
                if not self._fill():
                    raise _Unreadable(line, f"it is not JSON ({error.msg})") from None

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        if more := self._text.read(max(1 << 16, len(self._buffer) - self._at)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)


def _table(text: TextIO, usual: str, columns: list[str]) -> Parsed:
    def lines() -> Iterator[str]:
        for number, line in _lines(text):
            if line is None:
                raise _Unreadable(number, TOO_LONG)
            yield line

    csv.field_size_limit(MAX_RECORD_CHARS)
    remaining = lines()
    above, header, dialect = _find_header(remaining, usual, columns)
    reader = csv.reader(remaining, strict=True, **dialect)
    while True:
        number = above + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cause = f"its quotes are wrong ({error}). Quote the cell, and double each quote in it"
            raise _Unreadable(number, cause) from None
        if cells is None:
            return
        if not "".join(cells).strip() or list(map(normal_name, cells)) == header:
            continue
        if "".join(cells[len(header) :]).strip():
            cause = f"it has {len(cells)} cells, but the header has {len(header)}"
            yield number, cells, f"{cause}. Quote a cell that holds {dialect['delimiter']!r}"
        else:
            fields = {name: cell or None for name, cell in zip(header, cells, strict=False)}
            yield number, fields, None


def _find_header(
    lines: Iterator[str], usual: str, columns: list[str]
) -> tuple[int, list[str], dict[str, Any]]:
    """The first line that names one of the columns, under any common delimiter."""
    first = ""
    for number, line in enumerate(itertools.islice(lines, _LINES_ABOVE_HEADER), 1):
        first = first or line.strip()
        for delimiter in (usual, ",", ";", "\t", "|"):
            dialect: dict[str, Any] = {"delimiter": delimiter}
            dialect["skipinitialspace"] = f"{delimiter} " in line
            header = [normal_name(cell) for cell in next(csv.reader([line], **dialect), [])]
            if known := [name for name in header if name in columns]:
                if len(set(known)) < len(known):
                    raise _Unreadable(number, "the header names a column twice")
                return number, header, dialect
    raise _Unreadable(
        1,
        f"no header names a column {' or '.join(columns)}; the file begins {first[:80]!r}. "
        "Name the column with --column",
    )


def _parquet(content: IO[bytes], columns: list[str]) -> Iterator[tuple[int, Any, float]]:
    """Each row's number, its value, and the share of the file that is done."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise _Unreadable(
            1, "Parquet needs pyarrow. Install the extra: pip install '.[parquet]'"
        ) from None
    file = pyarrow.parquet.ParquetFile(content, buffer_size=1 << 20, pre_buffer=False)
    names = file.schema_arrow.names
    if not any(normal_name(name) in columns for name in names):
        raise _Unreadable(
            1, f"it has the columns {names}, but no {' or '.join(columns)}. Give --column"
        )
    wanted = [name for name in names if normal_name(name) in (*columns, "id")]
    batches = file.iter_batches(batch_size=64, columns=wanted)
    for number, value in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        yield number, value, number / file.metadata.num_rows
