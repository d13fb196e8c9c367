"""Chooses among a dataset's splits, so that test data is never mixed with training data unasked."""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path

from vllm_logits.dump.readers.items import InputError

_HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(train|test)(?:ing)?(?![a-z])|(?<![a-z])(validation|valid|val|dev|eval)(?![a-z])"
)


def unwanted_files(found: dict[Path, Path], wanted: Sequence[str]) -> list[Path]:
    """Returns the files outside the wanted splits. `found` maps a file to its input folder."""
    saved_splits = functools.cache(_saved_splits)
    declared = {
        file: file.parent.name.lower()
        for file in found
        if file.parent.name in saved_splits(file.parent.parent)
    }
    split_of = {file: declared.get(file) or _named_split(file, found[file]) for file in found}
    present = sorted({split for split in split_of.values() if split})
    training = [split for split in present if split.startswith("train")]
    # Splits that are only guessed from file names count only if one of them is for training.
    if not wanted and len(present) > 1 and (training or len({*declared.values()}) > 1):
        raise InputError(
            f"The input has the splits {', '.join(present)}. Choose one, as in --split "
            f"{(training or present)[0]}, or several, with commas. --split all reads everything."
        )
    if not wanted or list(wanted) == ["all"]:
        return []
    if missing := [split for split in wanted if split not in present]:
        hint = f". It has {', '.join(present)}." if present else " in a folder. Leave --split out."
        raise InputError(f"The input has no split {missing[0]!r}{hint}")
    return [file for file, split in split_of.items() if split not in wanted]


def _named_split(file: Path, folder: Path) -> str | None:
    """Returns the split in a file's name, or else in the name of the nearest folder above it."""
    if (shard := _HUB_SHARD.match(file.name.lower())) and _SPLIT_WORD.search(shard[1]):
        return shard[1]  # The Hub names a shard after its whole split, such as train_sft.
    for name in reversed(file.relative_to(folder).parts):
        if word := _SPLIT_WORD.search(name.lower()):
            return word[1] or word[2]
    return None


def _saved_splits(folder: Path) -> list[str]:
    """Returns the splits of a `DatasetDict` that was saved in this folder."""
    try:
        return list(json.loads((folder / "dataset_dict.json").read_bytes())["splits"])
    except (OSError, ValueError, KeyError, TypeError):
        return []
