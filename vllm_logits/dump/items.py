"""A record as its file has it, and the ways in which input can be wrong."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

MAX_RECORD_CHARS = 16 << 20
TOO_LONG = f"the record has more than {MAX_RECORD_CHARS:,} characters. Split it"

# What is odd about a record that is stored all the same: each kind, with a detail or "".
Warnings = dict[str, str]


class InputError(ValueError):
    """The input cannot be read any further."""


class BadRecord(ValueError):
    """One record cannot be stored, and the others can."""


class Unreadable(Exception):
    """Takes a line and a cause. The next record's start is unknown, so none can be skipped."""


class Parsed(NamedTuple):
    """`problem` is set if the record could not even be parsed.

    `share` is how much of the file is done, where its position does not show that.
    """

    line: int
    value: Any
    problem: str | None = None
    warnings: Warnings | None = None
    share: float | None = None


Records = Iterator[Parsed]


@dataclass(frozen=True)
class Item:
    """`offset` counts the bytes that have been read, for the progress bar."""

    file: str
    line: int
    offset: int
    value: Any
    problem: str | None = None
    warnings: Warnings = field(default_factory=dict)

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"


def normal_name(name: str) -> str:
    return name.strip("\ufeff \t\xa0").lower()


def checked_text(text: str) -> str:
    if len(text) > MAX_RECORD_CHARS:
        raise BadRecord(TOO_LONG)
    if not text:
        raise BadRecord("its text is empty")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = ascii(text[max(0, error.start - 20) : error.end + 20])
        if not "\udc80" <= text[error.start] <= "\udcff":  # which stand for bytes
            raise BadRecord(
                f"it holds half of a surrogate pair, near {near}, as when an emoji is cut in two. "
                "Remove that half"
            ) from None
        raise BadRecord(
            f"it is not UTF-8, near {near}. Save the file as UTF-8, or name its encoding, as in "
            "--encoding cp1252"
        ) from None
    return text
