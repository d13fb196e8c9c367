"""A record as its file has it, and the ways in which input can be wrong."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm_logits.tokens import TokenError, Warnings
from vllm_logits.tokens.messages import parsed

MAX_RECORD_CHARS = 16 << 20
TOO_LONG = f"the record has more than {MAX_RECORD_CHARS:,} characters. Split it"


class InputError(ValueError):
    """The input cannot be read any further."""


class BadRecord(ValueError):
    """One record cannot be stored, and the others can."""


class Unreadable(Exception):
    """Takes a line and a cause. The next record's start is unknown, so none can be skipped."""


@dataclass(frozen=True)
class Reading:
    """How to read each file.

    Attributes:
        columns: The fields that can hold a record's content.
        others: The other fields that matter.
        drops_nulls: Whether a null in Parquet or Arrow is left out even where it may be real.
    """

    columns: list[str]
    others: list[str]
    encoding: str | None = None
    drops_nulls: bool = False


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


def short_of_memory(item: Item, cause: str) -> InputError:
    """It stops the run, and is no bad record: the same record may fit in a moment."""
    return InputError(
        f"The host is short of memory for {item.place}: {cause} Free some, or split that record. "
        "The same command then resumes."
    )


def without(name: str) -> str:
    return f"To do without that, give --ignore {name}"


def parsed_field(name: str, value: Any, can_be_ignored: bool = True) -> Any:
    """A table holds a list or an object as JSON."""
    try:
        return parsed(f"its {name}", value)
    except TokenError as error:
        raise BadRecord(f"{error} {without(name)}" if can_be_ignored else str(error)) from None


def parsed_cell(value: Any) -> Any:
    """Returns the list or the object that a text holds as JSON, or else the value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
    return value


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
