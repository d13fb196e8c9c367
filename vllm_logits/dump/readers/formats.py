"""Lists the file formats, and reads one file of any of them in bounded memory."""

import io
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from vllm_logits.dump.readers import arrow, compression, json_values, lines, tables
from vllm_logits.dump.readers.items import InputError, Item, ParseError, Reading


class Reader(NamedTuple):
    read: Callable[[Any, Reading], Iterator[Item]]  # It takes the open, decompressed file.
    suffixes: tuple[str, ...] = ()
    is_text: bool = True  # Whether `read` takes a text stream. Otherwise it takes a binary one.
    newline: str | None = None  # This has the meaning that it has for `open`.


# The keys are the values of --format.
KINDS = {
    "jsonl": Reader(json_values.read_lines, (".jsonl", ".ndjson")),
    "json": Reader(json_values.read, (".json",)),
    "parquet": Reader(arrow.read_parquet, (".parquet", ".pq"), is_text=False),
    "arrow": Reader(arrow.read_ipc, (".arrow", ".feather", ".ipc"), is_text=False),
    "csv": Reader(partial(tables.read, "csv"), (".csv",), newline=""),
    "tsv": Reader(partial(tables.read, "tsv"), (".tsv", ".tab"), newline=""),
    "tsv-quoted": Reader(partial(tables.read, "tsv-quoted"), newline=""),
    "tsv-unquoted": Reader(partial(tables.read, "tsv-unquoted"), newline=""),
    "txt": Reader(lines.read, (".txt", ".text")),
}
_SAMPLE_BYTES = 4096


def kind_of(file: Path) -> str | None:
    """Returns the format that a file's name shows, such as "jsonl" for a.jsonl.gz."""
    plain = file.with_suffix("") if file.suffix.lower() in compression.CODECS else file
    return next((kind for kind in KINDS if plain.suffix.lower() in KINDS[kind].suffixes), None)


def read(file: Path, reading: Reading, start: int) -> Iterator[Item]:
    """Yields a file's records. Their offsets are bytes of the file on disk, plus `start`."""
    parse, _, is_text, newline = KINDS[str(reading.kind or kind_of(file))]
    line, size = 0, file.stat().st_size
    try:
        with file.open("rb") as raw, compression.decompressed(raw, file) as content:
            stream = open_text(content, reading.encoding, newline) if is_text else content
            for item in parse(stream, reading):
                offset = raw.tell() if item.progress is None else int(item.progress * size)
                line, item.file, item.offset = item.line, str(file), start + offset
                yield item
    except ParseError as error:
        raise InputError(f"{file}, line {error.args[0]}: {error.args[1]}.") from None
    except Exception as error:  # Each decompressor raises its own type.
        hint = " Name its encoding, as in --encoding utf-16-le." * isinstance(error, UnicodeError)
        cause = f"it cannot be read ({error}).{hint}"
        raise InputError(f"{file}, after line {line}: {cause}") from error


def open_text(stream: Any, encoding: str | None = None, newline: str | None = None) -> TextIO:
    """Decodes a binary stream. Bad bytes become lone surrogates, which `checked_text` refuses.

    Only UTF-8, UTF-16 and UTF-32 are detected, since code pages look alike and a wrong guess would
    change the tokens. Raises `UnicodeError` if the encoding is not given and is unclear.
    """
    if not encoding:
        stream = stream if hasattr(stream, "peek") else io.BufferedReader(stream)
        sample = stream.peek(_SAMPLE_BYTES)[:_SAMPLE_BYTES]
        text = sample.decode(encoding := json.detect_encoding(sample), "ignore")
        # A UTF-16 line break shows a NUL if read as UTF-8, and U+0A00 in the wrong byte order.
        if text.count("\0") + text.count("\u0a00") >= max(1, text.count("\n")):
            raise UnicodeError("it holds NUL bytes, as UTF-16 and binary files do")
    return io.TextIOWrapper(stream, encoding, "surrogateescape", newline)
