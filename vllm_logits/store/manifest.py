"""Reads and writes a store's manifest.json, and the journal of a dump that is under way.

A shard belongs to the store once either file lists it. A commit only appends a line to the journal,
so its cost does not grow with the store.
"""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from vllm_logits import files, logits
from vllm_logits.store import packing
from vllm_logits.store.record import StoreError

NAME, JOURNAL, REJECTS = "manifest.json", "journal.jsonl", "rejects.jsonl"
HEAD, BACKGROUND, TOKENIZER = "head.safetensors", "background.safetensors", "tokenizer.json"
_FORMAT, VERSION = "vllm-logits/store", 4

Manifest = dict[str, Any]


def read(folder: Path) -> Manifest:
    path = folder / NAME
    if not path.is_file():
        raise StoreError(f"{folder} is not a store: it has no {NAME}.")
    try:
        manifest: Manifest = json.loads(path.read_bytes())
        kind, version = manifest["format"], int(manifest["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise StoreError(f"{path} is damaged, or is not ours ({error!r}).") from error
    if kind != _FORMAT:
        raise StoreError(f"{folder} is not a store: its format is {kind!r}.")
    if version > VERSION:
        raise StoreError(f"{folder} has format version {version}. Upgrade vllm-logits.")
    if manifest.pop("sha256", None) != _checksum(manifest):
        raise StoreError(f"{path} is damaged: it does not match its checksum.")
    with contextlib.suppress(FileNotFoundError):
        _replay(folder / JOURNAL, manifest)
    return manifest


def write(folder: Path, manifest: Manifest) -> None:
    """Writes the manifest and deletes the journal, so `manifest` must include all its changes."""
    whole = {"format": _FORMAT} | manifest
    with files.replacing(folder / NAME) as partial:
        partial.write_text(json.dumps(whole | {"sha256": _checksum(whole)}, indent=1) + "\n")
    (folder / JOURNAL).unlink(missing_ok=True)


def commit(
    folder: Path, manifest: Manifest, shard: dict[str, Any] | None, changes: dict[str, Any]
) -> None:
    """Adds a shard and sets fields, on disk and then in `manifest`."""
    entry = {"format_version": manifest["format_version"], "after": manifest["read"]}
    entry |= {"shard": shard, "set": changes}
    append(folder / JOURNAL, [entry | {"sha256": _checksum(entry)}])
    _apply(entry, manifest)


def append(path: Path, entries: list[dict[str, Any]]) -> int:
    """Appends JSON lines and syncs them to disk. Returns the file's new size."""
    try:
        with path.open("ab") as file:
            file.writelines(json.dumps(entry, default=repr).encode() + b"\n" for entry in entries)
            file.flush()
            os.fsync(file.fileno())
            return file.tell()
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror or error}") from error


def version_for(settings: dict[str, Any]) -> int:
    """Returns the oldest version that can hold a dump with these settings, but never 1."""
    view = settings.get("view", {})
    if settings.get("keep") or (view.keys() & packing.OPTIONS and not settings.get("sparse")):
        return 4
    return max(2, int(logits.version_for(view)))


def total(manifest: Manifest, name: str) -> int:
    return sum(shard[name] for shard in manifest["shards"])


def _replay(journal: Path, manifest: Manifest) -> None:
    """Applies the journal. It skips a half-written last line, and lines that the manifest has."""
    for number, line in enumerate(journal.read_bytes().split(b"\n")[:-1], 1):
        try:
            entry = json.loads(line)
            is_valid = entry.pop("sha256") == _checksum(entry)
        except (ValueError, KeyError, TypeError, AttributeError):
            is_valid = False
        if not is_valid:
            raise StoreError(
                f"{journal} is damaged at line {number}. Delete that line and those after it, and "
                "the dump will do their records again."
            )
        if entry["after"] == manifest["read"]:
            _apply(entry, manifest)


def _apply(entry: dict[str, Any], manifest: Manifest) -> None:
    manifest.update(entry["set"])
    if entry["shard"] is not None:
        manifest["shards"].append(entry["shard"])


def _checksum(manifest: Manifest) -> str:
    canonical = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()
