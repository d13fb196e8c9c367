"""Reads the rows of CSV and TSV files, as spreadsheets and scripts write them.

A table has no types and often no quotes, so a row that could be read in two ways is refused.
"""

import csv
import re
from collections.abc import Iterator
from typing import TextIO

from vllm_logits.dump.readers import items
from vllm_logits.dump.readers.items import Item, ParseError, Reading, normal_name
from vllm_logits.dump.readers.lines import numbered
from vllm_logits.dump.readers.table_header import Header, find_header

_IF_UNQUOTED = "If quotes in this file are plain text, give --format tsv-unquoted"
_OR_QUOTED = f"{_IF_UNQUOTED}, and otherwise --format tsv-quoted"
# This matches a quoted cell that needs no quotes. A program that writes one quotes the header too.
_NEEDLESSLY_QUOTED = re.compile(r'(^|\t)"[^"\t\r\n,;]+"(\t|\r?$)')
_LIST_OF_INTEGERS = re.compile(r"\s*\[\s*\d+([\s,]+\d+)*\s*\]\s*")
_Row = tuple[int, list[str], bool]


def read(kind: str, text: TextIO, reading: Reading) -> Iterator[Item]:
    """Yields each row as a dict. `text` must keep its line endings, as the csv module requires."""
    csv.field_size_limit(items.MAX_RECORD_CHARS)
    header, lines = find_header(_lines(text), kind, columns := reading.columns)
    names, warnings = header.names, {}
    if header.title:
        warnings["Lines above a table's header were left out"] = repr(header.title[:80])
    rows = _with_neighbours(_rows(lines, header, kind))
    for before, (number, cells, is_header), after in rows:
        # A line break in an unquoted cell splits its row into two lines. One of them can still have
        # the header's width: if the cell is the first or the last, or if its text holds the
        # delimiter, which in prose is followed by a space. The short neighbour gives that away.
        has_prose = any(cell.startswith(" ") for cell in cells[1:])
        is_cut = (after < len(names) and (has_prose or names[-1] in columns)) or (
            before < len(names) and (has_prose or names[0] in columns)
        )
        fields = {name: cell or None for name, cell in zip(names, cells, strict=False)}
        contents = [fields.get(name) for name in columns if name not in ("input_ids", "text")]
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
        elif any(contents) and all(map(_LIST_OF_INTEGERS.fullmatch, filter(None, contents))):
            problem = (
                "its lists could be token ids or text. Save the file as JSON Lines, which tells "
                "them apart, or name a column of ids input_ids"
            )
        yield Item(number, cells if problem else fields, problem, warnings)
        warnings = {}


def _lines(text: TextIO) -> Iterator[str]:
    for number, line in numbered(text):
        if line is None:
            raise ParseError(number, items.TOO_LONG)
        yield line.removeprefix("\ufeff") if number == 1 else line


def _rows(lines: Iterator[str], header: Header, kind: str) -> Iterator[_Row]:
    """Yields each row's line number, its cells, and whether it is a copy of the header's line."""
    # Many programs write tabs between cells and never quote.
    quoting_is_unknown = header.dialect["delimiter"] == "\t" and kind in ("csv", "tsv")
    taken: list[str] = []  # The lines that the csv module has consumed for the current row.

    def recorded() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader, width = csv.reader(recorded(), strict=True, **header.dialect), len(header.names)
    while True:
        number = header.number + reader.line_num + 1
        taken.clear()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cause = f"its quotes are wrong ({error}). Quote the cell, and double each quote in it"
            raise ParseError(number, cause + f". {_IF_UNQUOTED}" * quoting_is_unknown) from None
        if cells is None:
            return
        if quoting_is_unknown and _could_be_rows(taken, width):
            cause = f"quotes join {len(taken)} lines into one record, but they could be records"
            raise ParseError(number, f"{cause} of their own. {_OR_QUOTED}")
        if quoting_is_unknown and '"' not in header.line and _NEEDLESSLY_QUOTED.search(taken[0]):
            raise ParseError(number, f"a cell's quotes may be a part of its text. {_OR_QUOTED}")
        names = list(map(normal_name, cells))
        if width > 1 and names != header.names and sorted(names) == sorted(header.names):
            cause = "it is a header with the columns in another order, as when files are joined"
            raise ParseError(number, f"{cause}. Give those files separately")
        # A repeated header is dropped, but with one column it cannot be told from a record.
        if "".join(cells).strip() and (width == 1 or names != header.names):
            yield number, cells, taken[0].strip("\ufeff\r\n") == header.line.strip("\r\n")


def _with_neighbours(rows: Iterator[_Row]) -> Iterator[tuple[float, _Row, float]]:
    """Yields each row between its two neighbours' widths. A missing neighbour's is infinite."""
    before, row = float("inf"), next(rows, None)
    while row is not None:
        after = next(rows, None)
        yield before, row, float("inf") if after is None else len(after[1])
        before, row = len(row[1]), after


def _could_be_rows(lines: list[str], width: int) -> bool:
    """Returns whether the lines that quotes join into one TSV row could be rows of their own."""
    later = [line for line in lines[1:] if line.strip()]
    is_row = (line.count("\t") >= min(1, width - 1) and line[0] != "\t" for line in later)
    return any(is_row) and (width == 1 or lines[0].count("\t") >= width - 1)
