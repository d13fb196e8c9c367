"""Keeps a data set's test split from being mixed with its training data."""

import json
import re
from pathlib import Path

from vllm_logits.dump.items import InputError

_IN_A_NAME = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")


def other_splits(files: list[Path], folder: Path, wanted: list[str]) -> dict[Path, str]:
    """Returns those of a folder's files that are not in a wanted split, each with the reason.

    If none is wanted, a folder of several splits is refused.
    """
    saved = {parent: _saved_splits(parent) for file in files for parent in file.parents[1:2]}
    declared = {
        file: file.parent.name
        for file in files
        if file.parent.name in saved.get(file.parent.parent, ())
    }
    names = {file: str(file.relative_to(folder)).lower() for file in files}
    named = {file: found[1] for file, name in names.items() if (found := _IN_A_NAME.search(name))}
    present = sorted({*(named | declared).values()})
    if not wanted:
        if len({*declared.values()}) > 1 or ("train" in present and len(present) > 1):
            raise InputError(
                f"{folder} has the splits {', '.join(present)}. Choose one, as in --split "
                f"{'train' if 'train' in present else present[0]}, or several, with commas."
            )
        return {}

    def is_in(file: Path, split: str) -> bool:
        if file in declared:
            return declared[file].lower() == split
        return bool(re.search(rf"(?<![a-z]){re.escape(split)}(?![a-z])", names[file]))

    for split in wanted:
        if not any(is_in(file, split) for file in files):
            have = f"It has {', '.join(present)}." if present else "Leave --split out."
            raise InputError(f"{folder} has no split {split!r}. {have}")
    others = (file for file in files if not any(is_in(file, split) for split in wanted))
    return dict.fromkeys(others, "it is not in the split")


def _saved_splits(folder: Path) -> list[str]:
    """Returns the splits of a `DatasetDict` that was saved in this folder."""
    try:
        return list(json.loads((folder / "dataset_dict.json").read_bytes())["splits"])
    except (OSError, ValueError, KeyError, TypeError):
        return []
