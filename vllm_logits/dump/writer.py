"""Owns a store's folder while a dump runs. Whenever it is killed, the manifest is true."""

import fcntl
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any, Self

from vllm_logits.dump.blocks import Block
from vllm_logits.store import StoreError, manifest, open_store

PLAN = ".plan"
_LOCK = ".lock"
_LEFTOVER = re.compile(r"\d{6,}-[0-9a-f]{8}\.safetensors|\.[0-9a-f]{32}\.partial")


class Writer:
    def __init__(self, folder: Path) -> None:
        if folder.exists() and not folder.is_dir():
            raise StoreError(f"{folder} is a file. The last argument is the store's folder.")
        others = folder.exists() and not (folder / manifest.NAME).exists() and os.listdir(folder)
        if others and any(name != _LOCK and not _LEFTOVER.fullmatch(name) for name in others):
            raise StoreError(f"{folder} holds other files. Give a new or empty folder.")
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._lock = folder, (folder / _LOCK).open("a")
        try:
            # Unlike flock, this does not pass to an engine that outlives us.
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            self._lock.close()
            raise StoreError(f"Another dump is writing to {folder}. Wait for it to end.") from None
        self.manifest: manifest.Manifest = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.close()

    def begin(self, settings: dict[str, Any], inputs: list[dict[str, Any]]) -> None:
        """Starts a store, or checks that the one there is of the same dump."""
        settings = json.loads(json.dumps(settings))
        self.manifest = {"complete": False, "settings": settings, "inputs": inputs, "read": {}}
        self.manifest |= {"stopped_at_bad_input": False, "rejected": 0, "rejects_bytes": 0}
        self.manifest["shards"] = []
        if not (self.folder / manifest.NAME).exists():
            return
        earlier = open_store(self.folder, partial=True).manifest
        if not earlier["read"]:  # which has nothing to lose
            return
        if changed := [
            name for name in settings if settings[name] != earlier["settings"].get(name)
        ]:
            name = changed[0]
            raise StoreError(
                f"{self.folder} was begun with {name} {earlier['settings'].get(name)!r}, not "
                f"{settings[name]!r}. Use the same settings, or a new folder."
            )
        # A bad record may be mended. The records before it are checked as they are passed.
        if inputs != earlier["inputs"] and not earlier["stopped_at_bad_input"]:
            odd = [
                each["name"]
                for each in (*inputs, *earlier["inputs"])
                if (each in inputs) != (each in earlier["inputs"])
            ]
            raise StoreError(
                f"The input has changed since {self.folder} was begun "
                f"({odd[0] if odd else 'the order of its files'}). Restore it, or use a new folder."
            )
        self.manifest = earlier | {"inputs": inputs}

    def resume(self) -> None:
        """Drops whatever an earlier run wrote after its last commit."""
        self._save(stopped_at_bad_input=False)
        self._sweep()
        if (rejects := self.folder / manifest.REJECTS).exists():
            os.truncate(rejects, min(rejects.stat().st_size, self.manifest["rejects_bytes"]))

    def commit(self, block: Block, shard: dict[str, Any] | None) -> None:
        """Blocks come in order. One with only rejects has no shard."""
        shards, changes = self.manifest["shards"], {}
        if shard is not None:
            if shards and shard["dtypes"] != shards[0]["dtypes"]:
                raise StoreError(
                    f"The rows now come as {shard['dtypes']}, but the store has "
                    f"{shards[0]['dtypes']}. Run the model in the same dtype as before."
                )
            shards = [*shards, shard]
        if block.rejects:
            with (self.folder / manifest.REJECTS).open("ab") as file:
                for reject in block.rejects:
                    line = json.dumps({"format_version": 1} | reject, default=repr)
                    file.write(line.encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
                changes = {"rejects_bytes": file.tell()}
        rejected = self.manifest["rejected"] + len(block.rejects)
        self._save(shards=shards, read=block.read, rejected=rejected, **changes)

    def note_bad_input(self) -> None:
        self._save(stopped_at_bad_input=True)

    def finish(self) -> None:
        self._sweep()
        self._save(complete=True)

    def _save(self, **changes: Any) -> None:
        manifest.write(self.folder, self.manifest | changes)
        self.manifest |= changes

    def _sweep(self) -> None:
        listed = {shard["file"] for shard in self.manifest["shards"]}
        for name in os.listdir(self.folder):
            if _LEFTOVER.fullmatch(name) and name not in listed:
                (self.folder / name).unlink(missing_ok=True)
        shutil.rmtree(self.folder / PLAN, ignore_errors=True)
