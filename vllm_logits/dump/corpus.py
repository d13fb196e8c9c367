"""Finds the input files, and reads them one after the other."""

import dataclasses
import glob
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_logits.dump import formats
from vllm_logits.dump.formats import InputError, Item


class Corpus:
    def __init__(
        self, patterns: list[str], kind: str | None, columns: list[str], store: Path
    ) -> None:
        found = (file for pattern in patterns for file in _expand(pattern, kind, store.resolve()))
        self.files = list({file.resolve(): file for file in found}.values())
        self._kinds = [kind or formats.kind_of(file) for file in self.files]
        for file, own in zip(self.files, self._kinds, strict=True):
            if own is None:
                raise InputError(
                    f"The name of {file} does not say what it holds. Give --format: one of "
                    f"{', '.join(formats.KINDS)}."
                )
        self._columns = columns
        self.size = sum(file.stat().st_size for file in self.files)

    def describe(self) -> list[dict[str, Any]]:
        """By name and content, so that a corpus can be moved."""
        described = []
        for file in self.files:
            with file.open("rb") as content:
                checksum = hashlib.file_digest(content, "sha256").hexdigest()
            described.append({"name": file.name, "bytes": file.stat().st_size, "sha256": checksum})
        return described

    def __iter__(self) -> Iterator[Item]:
        """An item's `offset` counts from the start of the corpus."""
        before = 0
        for file, kind in zip(self.files, self._kinds, strict=True):
            for item in formats.read(file, str(kind), self._columns):
                yield dataclasses.replace(item, offset=before + item.offset)
            before += file.stat().st_size


def _expand(pattern: str, kind: str | None, store: Path) -> list[Path]:
    given = Path(pattern)
    if given.is_file():
        return [given]
    if given.exists() and not given.is_dir():
        raise InputError(
            f"{pattern} is not a regular file, so it could not be read again to resume."
        )
    files = []
    for match in (
        [given] if given.is_dir() else map(Path, sorted(glob.glob(pattern, recursive=True)))
    ):
        if not match.is_dir():
            files.append(match)
            continue
        for file in sorted(match.rglob("*")):
            hidden = any(part.startswith((".", "~$")) for part in file.relative_to(match).parts)
            if file.is_file() and not hidden and (kind or formats.kind_of(file)):
                files.append(file)
    if not (files := [file for file in files if store not in file.resolve().parents]):
        raise InputError(f"{pattern} matches no input file ({', '.join(formats.KINDS)}).")
    return files
