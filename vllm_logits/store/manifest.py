"""manifest.json: what a store holds. A shard is part of the store once it is listed here."""

import hashlib
import json
from pathlib import Path
from typing import Any

from vllm_logits import files
from vllm_logits.store.shard import StoreError

NAME, HEAD, TOKENIZER, REJECTS = (
    "manifest.json",
    "head.safetensors",
    "tokenizer.json",
    "rejects.jsonl",
)
_FORMAT, _VERSION = "vllm-logits/store", 1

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
    if version > _VERSION:
        raise StoreError(f"{folder} has format version {version}. Upgrade vllm-logits.")
    if manifest.pop("sha256", None) != _checksum(manifest):
        raise StoreError(f"{path} is damaged: it does not match its checksum.")
    return manifest


def write(folder: Path, manifest: Manifest) -> None:
    whole = {"format": _FORMAT, "format_version": _VERSION} | manifest
    with files.replacing(folder / NAME) as partial:
        partial.write_text(json.dumps(whole | {"sha256": _checksum(whole)}, indent=1) + "\n")


def total(manifest: Manifest, name: str) -> int:
    return sum(shard[name] for shard in manifest["shards"])


def _checksum(manifest: Manifest) -> str:
    canonical = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()
