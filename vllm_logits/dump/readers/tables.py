"""Reads the rows of CSV and TSV files, as spreadsheets and scripts write them.

A table has no types and often no quotes, so a row that could be read in two ways is refused.
"""

import csv
import re
from collections.abc import Iterator

from vllm_logits.dump.readers.items import (
    MAX_RECORD_CHARS,
    Parsed,
    Records,
    Unreadable,
    normal_name,
)
from vllm_logits.dump.readers.table_header import Header, find_header

KINDS = ("csv", "tsv", "tsv-quoted", "tsv-unquoted")
_IF_UNQUOTED = "If quotes in this file are plain text, give --format tsv-unquoted"
_OR_QUOTED = f"{_IF_UNQUOTED}, and otherwise --format tsv-quoted"
# No program quotes such a cell, unless it quotes the header too.
_NEEDLESSLY_QUOTED = re.compile(r'(^|\t)"[^"\t\r\n,;]+"(\t|\r?$)')
_LIST_OF_INTEGERS = re.compile(r"\s*\[\s*\d+([\s,]+\d+)*\s*\]\s*")


def read(lines: Iterator[str], kind: str, columns: list[str]) -> Records:
    """`lines` keep their own endings."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    header, lines = find_header(lines, kind, columns)
    names, warnings = header.names, {}
    if header.title:
        warnings["Lines above a table's header were left out"] = repr(header.title[:80])
    rows = _with_neighbours(_rows(lines, header, kind))
    for before, (number, cells, is_header), after in rows:
        # A line break in an unquoted cell leaves one line of full width if that cell is the first
        # or the last, or if its text also holds the delimiter, which a space then follows.
        has_prose = any(cell.startswith(" ") for cell in cells[1:])
        is_cut = (after < len(names) and (has_prose or names[-1] in columns)) or (
            before < len(names) and (has_prose or names[0] in columns)
        )
        fields = {name: cell or None for name, cell in zip(names, cells, strict=False)}
        problem = None
        if len(cells) != len(names):
            problem = (
                f"it has {len(cells)} cells, but the header has {len(names)}. Quote a cell that "
                f"holds {header.dialect['delimiter']!r} or a line break"
            )
        elif is_cut:
            problem = (
                "the line beside it has too few cells, and may be a part of its text. Quote a cell "
                "that holds a line break"
            )
        elif is_header:
            problem = "it repeats the header, as when files are joined. Delete it, or quote it"
        elif _could_be_ids(
            [fields.get(name) for name in columns if name not in ("input_ids", "text")]
        ):
            problem = (
                "its lists could be token ids or text. Save the file as JSON Lines, which tells "
                "them apart, or name a column of ids input_ids"
            )
        yield Parsed(number, cells if problem else fields, problem, warnings)
        warnings = {}


_Row = tuple[int, list[str], bool]


def _rows(lines: Iterator[str], header: Header, kind: str) -> Iterator[_Row]:
    """Yields each row's line number, its cells, and whether it is a copy of the header's line."""
    # Many programs write tabs between cells and never quote.
    quoting_is_unknown = header.dialect["delimiter"] == "\t" and kind in ("csv", "tsv")
    taken: list[str] = []

    def watched() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader, width = csv.reader(watched(), strict=True, **header.dialect), len(header.names)
    while True:
        number = header.number + reader.line_num + 1
        taken.clear()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cause = f"its quotes are wrong ({error}). Quote the cell, and double each quote in it"
            raise Unreadable(number, cause + f". {_IF_UNQUOTED}" * quoting_is_unknown) from None
        if cells is None:
            return
        if quoting_is_unknown and _could_be_rows(taken, width):
            cause = f"quotes join {len(taken)} lines into one record, but they could be records"
            raise Unreadable(number, f"{cause} of their own. {_OR_QUOTED}")
        if quoting_is_unknown and '"' not in header.line and _NEEDLESSLY_QUOTED.search(taken[0]):
            raise Unreadable(number, f"a cell's quotes may be a part of its text. {_OR_QUOTED}")
        names = list(map(normal_name, cells))
        if width > 1 and names != header.names and sorted(names) == sorted(header.names):
            cause = "it is a header with the columns in another order, as when files are joined"
            raise Unreadable(number, f"{cause}. Give those files separately")
        # A table of one column cannot tell a repeated header from a record.
        if "".join(cells).strip() and (width == 1 or names != header.names):
            yield number, cells, taken[0].strip("\ufeff\r\n") == header.line.strip("\r\n")


def _with_neighbours(rows: Iterator[_Row]) -> Iterator[tuple[float, _Row, float]]:
    """Adds the widths of the row before and the row after, which are infinite at the ends."""
    before, row = float("inf"), next(rows, None)
    while row is not None:
        after = next(rows, None)
        yield before, row, float("inf") if after is None else len(after[1])
        before, row = len(row[1]), after


def _could_be_rows(lines: list[str], width: int) -> bool:
    """Whether a later line of one record would also do as a record of its own."""
    later = [line for line in lines[1:] if line.strip()]
    is_row = (line.count("\t") >= min(1, width - 1) and line[0] != "\t" for line in later)
    return any(is_row) and (width == 1 or lines[0].count("\t") >= width - 1)


def _could_be_ids(cells: list[str | None]) -> bool:
    filled = [cell for cell in cells if cell]
    return bool(filled) and all(map(_LIST_OF_INTEGERS.fullmatch, filled))
