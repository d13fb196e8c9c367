"""Finds the input files, and reads them one after the other."""

import fnmatch
import glob
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_logits.dump.readers import compression, formats, splits
from vllm_logits.dump.readers.items import InputError, Item, Reading

# This matches the names of licences, READMEs and the like. A name may go on, as in LICENSE-MIT.txt,
# but not with a mere number: license_0001.txt is one of many data files.
_QUALIFIER = r"([-_.](?!\d+\.\w+$).*)?"
_METADATA = re.compile(
    r"((?i:copying|notice|changelog|citation|authors|checksums?|(md5|sha\d+)(sums?)?)"
    rf"|(?i:(data(set)?[-_])?(licen[cs]e|readme|requirements)){_QUALIFIER}"
    rf"|(.*[-_.])?(LICEN[CS]E|COPYING|NOTICE|README){_QUALIFIER})\.(?i:txt|text|md|rst|cff)"
    r"|(?i:licen[cs]e|copying|notice|readme|dataset_(infos?|dict)\.json)"
)
_DESCRIBES = "it describes the data"
# A file with one of these endings holds no records. Any other unknown file might.
_NOT_RECORDS = re.compile(r"\.(md|rst|py|ipynb|sh|ya?ml|toml|lock|log|crc|png|jpe?g|svg|gif|pdf)")


class FileCorpus:
    """The input files in order. Its `size` and its items' offsets count bytes."""

    def __init__(self, patterns: list[str], reading: Reading, store: Path) -> None:
        self._reading, self._store = reading, store.resolve()
        self._folder_of: dict[Path, Path] = {}  # The input folder in which a file was found.
        self.left_out: dict[str, str] = {}
        found = [file for pattern in self._data_among(patterns) for file in self._expand(pattern)]
        others = dict.fromkeys(splits.unwanted_files(self._folder_of, reading.splits))
        self.left_out |= {str(file): "it is not in the split" for file in others}
        if not (found := [file for file in found if file not in others]):
            raise InputError("--exclude leaves no input file.")
        distinct = {file.resolve(): file for file in found}
        self.files = list(distinct.values())
        for file in found:
            if file.absolute() != (read := distinct[file.resolve()]).absolute():
                self.left_out[str(file)] = f"it is the same file as {read}"
        for file in self.files:
            self.left_out.pop(str(file), None)  # It may also have been given by its name.
            if file.suffix.lower() in compression.UNSUPPORTED:
                raise InputError(
                    f"{file} is packed in a way that dump cannot read, whatever --format says. "
                    "Unpack it, or leave it out with --exclude GLOB."
                )
            if not (reading.kind or formats.kind_of(file)):
                raise InputError(
                    f"The name of {file} does not say what it holds. Give --format: one of "
                    f"{', '.join(formats.KINDS)}. Or leave it out, with --exclude GLOB."
                )
        self.size = sum(file.stat().st_size for file in self.files)

    def describe(self) -> list[dict[str, Any]]:
        """Identifies each file by its name and content, so that a moved corpus still resumes."""
        described = []
        for file in self.files:
            with file.open("rb") as content:
                checksum = hashlib.file_digest(content, "sha256").hexdigest()
            described.append({"name": file.name, "bytes": file.stat().st_size, "sha256": checksum})
        return described

    def __iter__(self) -> Iterator[Item]:
        start = 0
        for file in self.files:
            yield from formats.read(file, self._reading, start)
            start += file.stat().st_size

    def _data_among(self, patterns: list[str]) -> list[str]:
        """Leaves out a licence that is named beside data files, as when a shell expands data/*."""
        about = [p for p in patterns if _METADATA.fullmatch(Path(p).name) and Path(p).is_file()]
        folders = {Path(pattern).parent for pattern in patterns if pattern not in about}
        self.left_out |= {p: _DESCRIBES for p in about if Path(p).parent in folders}
        return [pattern for pattern in patterns if pattern not in self.left_out]

    def _expand(self, pattern: str) -> list[Path]:
        """Returns the data files that a file's name, a folder's name or a glob stands for."""
        given = Path(pattern)
        if given.is_file():
            return [] if self._is_excluded(given) else [given]
        if given.exists() and not given.is_dir():
            raise InputError(
                f"{pattern} is not a regular file, so it could not be read again to resume."
            )
        is_name = given.is_dir() or given.is_symlink()
        files: list[Path] = []
        for match in [given] if is_name else map(Path, sorted(glob.glob(pattern, recursive=True))):
            if self._is_excluded(match):
                continue
            if match.is_dir():
                inside = dict.fromkeys(self._walk(match, ()), match)
                self._folder_of |= inside
                files += inside
            elif _METADATA.fullmatch(match.name):
                self.left_out[str(match)] = _DESCRIBES
            else:
                files.append(match)
        if not (files := [file for file in files if self._store not in file.resolve().parents]):
            seen = "".join(f" {name}: {why}." for name, why in list(self.left_out.items())[:5])
            raise InputError(f"{pattern} matches no input file ({', '.join(formats.KINDS)}).{seen}")
        return files

    def _walk(self, folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        if folder.resolve() in (*above, self._store):  # This is a link cycle, or our own output.
            return
        saved = _saved_by_datasets(folder)
        for path in sorted(folder.iterdir()):
            if path.name.startswith((".", "~$")):
                self.left_out[str(path)] = "it is hidden"
            elif self._is_excluded(path):
                continue
            elif path.is_dir() and path.name != "LICENSES":
                yield from self._walk(path, (*above, folder.resolve()))
            elif path.is_dir() or _METADATA.fullmatch(path.name):
                self.left_out[str(path)] = _DESCRIBES
            elif saved is not None and path.name not in saved:
                self.left_out[str(path)] = "it is not among the saved dataset's files"
            elif not path.is_file() or (not self._reading.kind and _holds_no_records(path)):
                self.left_out[str(path)] = "it holds no records"
            else:
                yield path

    def _is_excluded(self, path: Path) -> bool:
        """Returns whether --exclude matches the end of a path. Refuses any other broken link."""
        for pattern in self._reading.excluded:
            ending = pattern.removeprefix("./").removeprefix("**/").rstrip("/")
            if fnmatch.fnmatchcase(f"/{path}", f"*/{ending}"):
                self.left_out[str(path)] = "--exclude names it"
                return True
        if not path.exists():
            raise InputError(f"{path} is a link to nothing. Restore its target, or remove it.")
        return False


def _holds_no_records(file: Path) -> bool:
    is_empty = not formats.kind_of(file) and not file.stat().st_size  # Spark's _SUCCESS is one.
    return is_empty or bool(_NOT_RECORDS.fullmatch(file.suffix.lower()))


def _saved_by_datasets(folder: Path) -> set[str] | None:
    """Returns the data files of a saved `Dataset`, whose folder may also hold caches of `map`."""
    try:
        state = json.loads((folder / "state.json").read_bytes())
        names = {entry["filename"] for entry in state["_data_files"]}
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if missing := [name for name in sorted(names) if not (folder / name).exists()]:
        raise InputError(f"{folder / missing[0]} is missing from the saved dataset. Restore it.")
    return names
