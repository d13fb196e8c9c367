"""Decides whether the data given to `write_store` is paths or records.

A list of strings could be either. A wrong guess would silently score file names as texts, or read
files that nobody meant, so a list that is unclear is refused.
"""

import contextlib
import glob
import itertools
import os
import re
import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from vllm_logits.dump.readers import formats, in_memory
from vllm_logits.dump.readers.items import InputError

_HINT = 'Give files as pathlib.Path objects, or each text as {"text": ...}.'
_MAX_PATH_CHARS = 4096
_MAX_LOOKUPS = 1000  # This bounds the time that a corpus of texts spends in the file system.
_LITERAL_START = re.compile(r"[^*?\[/]*")
# Prose and code also hold wildcards. As a glob, "/**/x" would search the whole disk.
_NOT_A_GLOB = re.compile(r"/+[*?\[]|[^*?\[]*+[*?\[].*\s")


def paths_in(data: Any) -> list[Any]:
    """Returns the files, folders and globs that `data` names, or none if it holds records."""
    if isinstance(data, str) and not _exists(data) and not _looks_like_a_path(data):
        raise InputError(
            f"{reprlib.repr(data)} matches no input file. To score it as a text, put it in a list."
        )
    if isinstance(data, str | os.PathLike):
        return [data]
    if not in_memory.is_sequence(data):
        return []
    names = (each for each in in_memory.entries(data) if isinstance(each, str | os.PathLike))
    likely = itertools.islice(_plausible_paths(names), _MAX_LOOKUPS)
    if (path := next(filter(_is_path, likely), None)) is None:
        if len(data) and all(map(_looks_like_a_path, in_memory.entries(data))):
            raise InputError(
                f"The data looks like file names, but {next(in_memory.entries(data))!r} matches "
                f"no file. {_HINT}"
            )
        return []
    for index, each in enumerate(in_memory.entries(data)):
        if not _is_path(each):
            raise InputError(
                f"The data mixes paths and records: {os.fspath(path)!r} is a path, but entry "
                f"{index}, {reprlib.repr(each)}, matches no file. {_HINT}"
            )
    found = list(in_memory.entries(data))
    if all(map(_could_be_a_text, found)):
        raise InputError(f"{path!r} could be a text, but it also names a file or folder. {_HINT}")
    return found


def _plausible_paths(entries: Iterable[Any]) -> Iterator[Any]:
    """Yields the entries that may be paths, and drops most texts without a system call for each."""
    names = [".."]
    with contextlib.suppress(OSError):
        names += map(str.lower, os.listdir())
    starts = {name[:end] for name in names for end in range(len(name) + 1)}
    for entry in entries:
        if not isinstance(entry, str):
            yield entry
        elif len(entry) < _MAX_PATH_CHARS and "\n" not in entry:
            start = _LITERAL_START.match(entry)
            if start and start[0].lower() in starts:
                yield entry


def _is_path(entry: Any) -> bool:
    if not isinstance(entry, str):
        return isinstance(entry, os.PathLike)
    if _NOT_A_GLOB.match(entry) and not formats.kind_of(Path(entry)):
        return os.path.lexists(entry)
    return _exists(entry)


def _exists(pattern: str) -> bool:
    """Returns whether a string names a file or a folder, or is a glob that matches one."""
    try:
        return os.path.lexists(pattern) or any(glob.iglob(pattern, recursive=True))
    except (ValueError, RecursionError):  # A text may hold a NUL, or thousands of slashes.
        return False


def _could_be_a_text(path: Any) -> bool:
    """Returns whether a path is a bare word or sign, such as "docs" or "*"."""
    if not isinstance(path, str):
        return False
    return not (re.search(r"\w/|/\w", path) or formats.kind_of(Path(path)))


def _looks_like_a_path(entry: Any) -> bool:
    """Returns whether an entry is one word that begins like a path or has a format's suffix."""
    if not isinstance(entry, str) or len(entry) >= _MAX_PATH_CHARS or len(entry.split()) != 1:
        return False
    return entry.startswith(("/", "./", "../", "~/")) or bool(formats.kind_of(Path(entry)))
