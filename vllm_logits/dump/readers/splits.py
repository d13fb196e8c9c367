"""Keeps a data set's test split from being mixed with its training data."""

import functools
import json
import re
from pathlib import Path

from vllm_logits.dump.readers.items import InputError

_EVERY_SPLIT = "all"
_HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_IN_A_NAME = re.compile(
    r"(?<![a-z])(train|test)(?:ing)?(?![a-z])|(?<![a-z])(validation|valid|val|dev|eval)(?![a-z])"
)


def other_splits(found: dict[Path, Path], wanted: list[str]) -> list[Path]:
    """Takes the files that were found in folders, each with that folder.

    Returns those that are in no wanted split. If none is wanted, several splits are refused.
    """
    saved_splits = functools.cache(_saved_splits)
    declared = {
        file: file.parent.name.lower()
        for file in found
        if file.parent.name in saved_splits(file.parent.parent)
    }
    split_of = {file: declared.get(file) or _named_split(file, found[file]) for file in found}
    present = sorted({split for split in split_of.values() if split})
    training = [split for split in present if split.startswith("train")]
    if not wanted and len(present) > 1 and (training or len({*declared.values()}) > 1):
        raise InputError(
            f"The input has the splits {', '.join(present)}. Choose one, as in --split "
            f"{(training or present)[0]}, or several, with commas. --split {_EVERY_SPLIT} reads "
            "every file."
        )
    if not wanted or wanted == [_EVERY_SPLIT]:
        return []
    for split in wanted:
        if split not in present:
            advice = f"It has {', '.join(present)}." if present else "Leave --split out."
            raise InputError(f"The input has no split {split!r} in a folder. {advice}")
    return [file for file, split in split_of.items() if split not in wanted]


def _named_split(file: Path, folder: Path) -> str | None:
    """The file's own name counts first, and then the folders above it, from the nearest."""
    if (shard := _HUB_SHARD.match(file.name.lower())) and _IN_A_NAME.search(shard[1]):
        return shard[1]  # such as train_sft
    for name in reversed(file.relative_to(folder).parts):
        if word := _IN_A_NAME.search(name.lower()):
            return word[1] or word[2]
    return None


def _saved_splits(folder: Path) -> list[str]:
    """Returns the splits of a `DatasetDict` that was saved in this folder."""
    try:
        return list(json.loads((folder / "dataset_dict.json").read_bytes())["splits"])
    except (OSError, ValueError, KeyError, TypeError):
        return []
