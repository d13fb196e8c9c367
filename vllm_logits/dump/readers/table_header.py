"""Finds the header of a CSV or TSV file, and infers the file's delimiter from it."""

import csv
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from vllm_logits.dump.readers.items import ParseError, normal_name

_MAX_LINES_ABOVE = 30


class Header(NamedTuple):
    number: int  # This is the header's line number, from 1.
    line: str
    names: list[str]
    dialect: dict[str, Any]  # These are the keyword arguments for `csv.reader`.
    title: str  # This is the first line of text above the header, or "".


def find_header(
    lines: Iterator[str], kind: str, columns: list[str]
) -> tuple[Header, Iterator[str]]:
    """Returns the first line that names one of the columns, and the lines below it."""
    above: list[str] = []
    for number in range(1, _MAX_LINES_ABOVE + 1):
        names, dialect = _as_header(line := next(lines, ""), kind, columns)
        if len(names) == 1 and names != ["text"]:  # It may be a title, such as Conversations.
            lines, ahead = itertools.tee(lines)
            following = _as_header(next(filter(str.strip, ahead), ""), kind, columns)[0]
            names = [] if len(following) > 1 else names
        if twice := [name for name in names if name in columns and names.count(name) > 1]:
            raise ParseError(number, f"the header names {twice[0]} twice. Rename one")
        if not names:
            if line.strip() and not line.startswith("sep="):
                above.append(line.strip())
            continue
        if earlier := [each for each in above if _could_be_header(each, names, dialect)]:
            raise ParseError(
                number,
                f"{line.strip()[:80]!r} could be the header, but so could {earlier[0][:80]!r} "
                "above it. Name a column of the upper line with --column, or delete that line",
            )
        return Header(number, line, names, dialect, above[0] if above else ""), lines
    raise ParseError(
        1,
        f"no header names a column {' or '.join(columns)}; the file begins "
        f"{''.join(above[:1])[:80]!r}. Name the column with --column",
    )


def _as_header(line: str, kind: str, columns: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Returns a line's cells and dialect, for the first delimiter that yields one of `columns`."""
    quoting = csv.QUOTE_NONE if kind == "tsv-unquoted" else csv.QUOTE_MINIMAL
    for delimiter in ("," if kind == "csv" else "\t", ",", ";", "\t", "|"):
        dialect: dict[str, Any] = {"delimiter": delimiter, "quoting": quoting}
        as_is, trimmed = (
            next(csv.reader([line], **dialect, skipinitialspace=trims), [])
            for trims in (False, True)
        )
        if not set(columns).isdisjoint(names := list(map(normal_name, trimmed))):
            # Cells lose their leading spaces only if the header's have some too.
            return names, dialect | {"skipinitialspace": as_is[1:] != trimmed[1:]}
    return [], {}


def _could_be_header(line: str, names: list[str], dialect: dict[str, Any]) -> bool:
    """Returns whether a line above the supposed header may be the real header, and not a title.

    The supposed header, whose cells are `names`, would then be a record with a cell such as "text".
    """
    cells = [cell for cell in next(csv.reader([line], **dialect)) if cell.strip()]
    if len(names) == 1:
        return " " not in line
    # In a title such as "My corpus, 2026", a space follows the comma.
    is_prose = any(cell.startswith(" ") for cell in cells[1:])
    return len(cells) >= max(2, len(names) - 1) and not is_prose
