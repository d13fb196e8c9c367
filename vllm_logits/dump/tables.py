"""Reads CSV and TSV files, as spreadsheets and scripts write them."""

import csv
import itertools
from collections.abc import Iterator
from typing import Any

from vllm_logits.dump.items import MAX_RECORD_CHARS, Parsed, Records, Unreadable, normal_name

KINDS = ("csv", "tsv", "tsv-quoted", "tsv-unquoted")
_LINES_ABOVE_HEADER = 30
_IF_UNQUOTED = "If quotes in this file are plain text, give --format tsv-unquoted"


def read(lines: Iterator[str], kind: str, columns: list[str]) -> Records:
    """`lines` keep their own endings."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    above, title, header, dialect, lines = _find_header(lines, kind, columns)
    warnings = {"Lines above a table's header were left out": repr(title[:80])} if title else {}
    # Many programs write tabs between cells and never quote.
    quoting_is_unknown = dialect["delimiter"] == "\t" and kind in ("csv", "tsv")
    taken: list[str] = []

    def watched() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader = csv.reader(watched(), strict=True, **dialect)
    while True:
        number = above + reader.line_num + 1
        taken.clear()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cause = f"its quotes are wrong ({error}). Quote the cell, and double each quote in it"
            raise Unreadable(number, cause + f". {_IF_UNQUOTED}" * quoting_is_unknown) from None
        if cells is None:
            return
        if quoting_is_unknown and _could_be_rows(taken, len(header)):
            raise Unreadable(
                number,
                f"quotes join {len(taken)} lines into one record, but they could be records of "
                f"their own. {_IF_UNQUOTED}, and otherwise --format tsv-quoted",
            )
        repeats_header = list(map(normal_name, cells)) == header  # as in files that were joined
        if not "".join(cells).strip() or (repeats_header and len(header) > 1):
            continue
        if repeats_header:
            warnings["A record that reads like its table's header was kept"] = ""
        if "".join(cells[len(header) :]).strip():
            cause = f"it has {len(cells)} cells, but the header has {len(header)}"
            problem = f"{cause}. Quote a cell that holds {dialect['delimiter']!r}"
            yield Parsed(number, cells, problem, warnings)
        else:
            fields = {name: cell or None for name, cell in zip(header, cells, strict=False)}
            yield Parsed(number, fields, None, warnings)
        warnings = {}


def _could_be_rows(lines: list[str], width: int) -> bool:
    """Whether a later line of one record would also do as a record of its own."""
    later = [line for line in lines[1:] if line.strip()]
    is_row = (line.count("\t") >= min(1, width - 1) and line[0] != "\t" for line in later)
    return any(is_row) and (width == 1 or lines[0].count("\t") >= width - 1)


def _find_header(
    lines: Iterator[str], kind: str, columns: list[str]
) -> tuple[int, str, list[str], dict[str, Any], Iterator[str]]:
    """The first line that names one of the columns.

    Returns its number, the first text above it, its names, the arguments of `csv.reader`, and the
    lines below it.
    """
    first = ""
    for number in range(1, _LINES_ABOVE_HEADER + 1):
        header, dialect = _as_header(line := next(lines, ""), kind, columns)
        if len(header) == 1 and header != ["text"]:  # which may be a title, such as Conversations
            lines, ahead = itertools.tee(lines)
            if len(_as_header(next(filter(str.strip, ahead), ""), kind, columns)[0]) > 1:
                header = []
        if twice := [name for name in header if name in columns and header.count(name) > 1]:
            raise Unreadable(number, f"the header names {twice[0]} twice. Rename one")
        if header:
            return number, "" if first.startswith("sep=") else first, header, dialect, lines
        first = first or line.strip()
    raise Unreadable(
        1,
        f"no header names a column {' or '.join(columns)}; the file begins {first[:80]!r}. "
        "Name the column with --column",
    )


def _as_header(line: str, kind: str, columns: list[str]) -> tuple[list[str], dict[str, Any]]:
    """The line's names under the first common delimiter that shows one of the columns, or none."""
    quoting = csv.QUOTE_NONE if kind == "tsv-unquoted" else csv.QUOTE_MINIMAL
    for delimiter in ("," if kind == "csv" else "\t", ",", ";", "\t", "|"):
        dialect: dict[str, Any] = {"delimiter": delimiter, "quoting": quoting}
        as_is, trimmed = (
            next(csv.reader([line], **dialect, skipinitialspace=trims), [])
            for trims in (False, True)
        )
        if not set(columns).isdisjoint(header := list(map(normal_name, trimmed))):
            # Cells lose their leading spaces only if the header's have some too.
            return header, dialect | {"skipinitialspace": as_is[1:] != trimmed[1:]}
    return [], {}
