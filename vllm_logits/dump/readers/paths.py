"""Decides whether the data given to `write_store` is paths or records.

A list of strings could be either. A wrong guess would silently score file names as texts, or read
files that nobody meant, so a list that is unclear is refused.
"""

import os
import re
from pathlib import Path
from typing import Any

from vllm_logits.dump.readers import formats
from vllm_logits.dump.readers.items import InputError


def paths_in(data: Any) -> list[Any]:
    """Returns the files, folders and globs that `data` names, or none if it holds records."""
    if isinstance(data, os.PathLike) or (isinstance(data, str) and data):
        return [data]
    if not isinstance(data, list | tuple) or not data:
        return []
    certain = [x for x in data if isinstance(x, os.PathLike) or (_has_form(x) and _exists(x))]
    is_all_paths = all(_has_form(each) or _exists(each) for each in data)
    # A glob is never certain, since only a search would show whether it matches anything.
    if is_all_paths and (certain or all(_has_form(each) and "*" in each for each in data)):
        return list(data)
    if is_all_paths or certain:
        raise InputError(
            f"It is unclear whether {os.fspath((certain or data)[0])!r} in the data is a path or a "
            'text. Give files as pathlib.Path objects, or each text as {"text": ...}.'
        )
    return []


def _has_form(entry: Any) -> bool:
    """Returns whether a string has a format's suffix, or has a folder and is a word or a glob."""
    if not isinstance(entry, str) or "\n" in entry:
        return False
    has_folder = re.search(r"\w/|/\w", entry) and (" " not in entry or entry.endswith("*"))
    return bool(has_folder or formats.kind_of(Path(entry)))


def _exists(entry: Any) -> bool:
    return isinstance(entry, os.PathLike) or (isinstance(entry, str) and os.path.exists(entry))
