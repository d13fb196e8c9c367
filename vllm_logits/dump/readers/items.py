"""The types that all readers share: a record as it was read, and the errors of bad input."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from vllm_logits.tokens import TokenError, Warnings
from vllm_logits.tokens.messages import parse_json

MAX_RECORD_CHARS = 16 << 20
TOO_LONG = f"the record has more than {MAX_RECORD_CHARS:,} characters. Split it"
IN_MEMORY = "<data>"  # Data in memory has this as its `Item.file`.


class InputError(ValueError):
    """The input cannot be read any further, so the run stops."""


class BadRecord(ValueError):
    """One record cannot be stored. The run can skip it and go on."""


class ParseError(Exception):
    """A reader cannot find where the next record starts. The arguments are a line and a cause."""


@dataclass(frozen=True)
class Reading:
    """How to read the input. `kind`, `splits` and `excluded` are --format, --split and --exclude.

    Attributes:
        columns: The fields that can hold a record's content, such as "text".
        others: The other fields that are used or checked, such as "id". No more need be read.
        kept: The fields of --keep, which are read too.
        drops_nulls: Whether to drop null tool-call arguments in Arrow data that may be real nulls.
    """

    columns: list[str]
    others: list[str]
    encoding: str | None = None
    drops_nulls: bool = False
    kind: str | None = None
    splits: Sequence[str] = ()
    excluded: Sequence[str] = ()
    kept: Sequence[str] = ()

    def needs(self, name: str) -> bool:
        return self.uses(name) or normal_name(name) in self.kept

    def uses(self, name: str) -> bool:
        return normal_name(name) in self.columns or normal_name(name) in self.others


@dataclass
class Item:
    """One record, as it was read. `problem` says why it is a bad record."""

    line: int
    value: Any
    problem: str | None = None
    warnings: Warnings = field(default_factory=dict)
    progress: float | None = None  # The fraction of the file done, if `tell()` does not show it.
    # A format's reader leaves these two to its caller.
    file: str = ""
    offset: int = 0  # This is how much of the corpus's `size` has been read.

    @property
    def place(self) -> str:
        return format_place(self.file, self.line)


def format_place(file: str, line: int) -> str:
    """Names a record in a message. For data in memory, `line` is the record's index, from 0."""
    return f"record {line}" if file == IN_MEMORY else f"{file}, line {line}"


def short_of_memory(item: Item, cause: str) -> InputError:
    """Returns an error that stops the run. The record is not a bad one, as it may fit later."""
    return InputError(
        f"The host is short of memory for {item.place}: {cause} Free some, or split that record. "
        "The same command then resumes."
    )


def ignore_hint(name: str) -> str:
    return f"To do without that, give --ignore {name}"


def parse_field(name: str, value: Any, can_be_ignored: bool = True) -> Any:
    """Decodes a field that a table stores as JSON text. A text that is not JSON is an error."""
    try:
        return parse_json(f"its {name}", value)
    except TokenError as error:
        raise BadRecord(f"{error} {ignore_hint(name)}" if can_be_ignored else str(error)) from None


def parse_if_json(value: Any) -> Any:
    """Returns the list or the object that a text holds as JSON, or else the value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
    return value


def as_json_types(value: Any) -> Any:
    """Converts dates, decimals and bytes to texts. It raises a TypeError for what it cannot."""

    def convert(other: Any) -> Any:  # pandas' times are subclasses, which msgspec does not take.
        if not hasattr(other, "isoformat"):
            raise TypeError(f"JSON has no {type(other).__name__}")
        return other.isoformat() if other == other else None

    return msgspec.to_builtins(value, enc_hook=convert)


def normal_name(name: str) -> str:
    return name.strip("\ufeff \t\xa0").lower()


def checked_text(text: str) -> str:
    """Returns the text, or raises `BadRecord` if it is too long, empty or not valid Unicode."""
    if not 0 < len(text) <= MAX_RECORD_CHARS:
        raise BadRecord(TOO_LONG if text else "its text is empty")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = ascii(text[max(0, error.start - 20) : error.end + 20])
        if not "\udc80" <= text[error.start] <= "\udcff":  # `open_text` maps bad bytes to these.
            raise BadRecord(
                f"it holds half of a surrogate pair, near {near}, as when an emoji is cut in two. "
                "Remove that half"
            ) from None
        raise BadRecord(
            f"it is not UTF-8, near {near}. Save the file as UTF-8, or name its encoding, as in "
            "--encoding cp1252"
        ) from None
    return text
