"""Owns a store's folder. The manifest lists only complete shards, so a killed run can resume."""

import contextlib
import datetime
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from vllm_logits.dump import tally
from vllm_logits.dump.blocks import Block
from vllm_logits.dump.readers.items import InputError
from vllm_logits.store import StoreError, manifest, open_store
from vllm_logits.store.shard import value_dtypes

_PLAN = ".plan"  # An unfinished run on Ray by an older release has left its tokens in this folder.
_LOCK = ".lock"
_NOT_FLAGS = ("model", "revision", "engine", "tokenizer", "vocab_size", "num_blocks", "view")
# The message about a bad record may tell the user to add one of these flags. So they may change
# while a store is unfinished. Its records are then checked to be what the new flags would give.
_CHANGEABLE_FLAGS = (
    "format",
    "encoding",
    "column",
    "ignore",
    "id_column",
    "truncate",
    "allow_dropped",
    "chat_template",
    "add_eos",
)
_LEFTOVER = re.compile(r"\d{6,}-[0-9a-f]{8}\.safetensors|\.[0-9a-f]{32}\.partial")
# A `lockf` lock keeps out only other processes, so each process also lists its own open stores.
_writers: "WeakValueDictionary[tuple[int, Path], Writer]" = WeakValueDictionary()


class Writer(contextlib.AbstractContextManager["Writer"]):
    """Locks the folder for as long as it is open."""

    def __init__(self, folder: Path) -> None:
        if folder.exists() and not folder.is_dir():
            raise StoreError(f"{folder} is a file. The last argument is the store's folder.")
        others = folder.exists() and not (folder / manifest.NAME).exists() and os.listdir(folder)
        if others and any(name != _LOCK and not _LEFTOVER.fullmatch(name) for name in others):
            raise StoreError(f"{folder} holds other files. Give a new or empty folder.")
        busy = StoreError(f"Another dump is writing to {folder}. Wait for it to end.")
        folder.mkdir(parents=True, exist_ok=True)
        if _writers.setdefault(key := (os.getpid(), folder.resolve()), self) is not self:
            raise busy
        with contextlib.ExitStack() as locks:
            locks.callback(_writers.pop, key)
            file = locks.enter_context((folder / _LOCK).open("a"))
            try:
                # A forked engine, which may outlive this process, would inherit a `flock` lock.
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise busy from None
            self.folder, self._locks = folder, locks.pop_all()
        self.manifest: manifest.Manifest = {}
        # This names the flags that differ from those of the run that began the store.
        self.changed_flags = ""

    def __exit__(self, *exception: object) -> None:
        self._locks.close()

    def begin(
        self, settings: dict[str, Any], inputs: list[dict[str, Any]], left_out: Iterable[str]
    ) -> None:
        """Starts a manifest, or checks that the folder's store has these settings and inputs."""
        settings = json.loads(json.dumps(settings, default=str))
        self.manifest = {"complete": False, "settings": settings, "inputs": inputs, "read": {}}
        self.manifest |= {"stopped_at_bad_input": False, "rejected": 0, "rejects_bytes": 0}
        self.manifest |= {"warnings": {}, "shards": [], "date": datetime.date.today().isoformat()}
        if not (self.folder / manifest.NAME).exists():
            return
        earlier = open_store(self.folder, partial=True).manifest
        if earlier["shards"]:  # A store with no shards has nothing to lose, and starts again.
            self._check_settings(earlier, settings)
            self._check_inputs(earlier, inputs, left_out)
            self.manifest |= earlier | {"settings": settings, "inputs": inputs}

    def resume(self, left_out: dict[str, str], observed: dict[str, Any] | None) -> None:
        """Drops whatever an earlier run wrote after its last commit."""
        if not self.manifest["shards"]:  # These files may be from a run with another model.
            for name in (manifest.JOURNAL, manifest.HEAD, manifest.BACKGROUND):
                (self.folder / name).unlink(missing_ok=True)
        self._save(
            format_version=manifest.version_for(self.manifest["settings"]),
            stopped_at_bad_input=False,
            left_out=left_out,
            # An older store gains the facts that it lacks, such as the weights' checksum.
            observed=(observed or {}) | (self.manifest.get("observed") or {}) or None,
        )
        self._delete_leftovers()
        if (rejects := self.folder / manifest.REJECTS).exists():
            os.truncate(rejects, min(rejects.stat().st_size, self.manifest["rejects_bytes"]))

    def commit(self, block: Block, shard: dict[str, Any] | None) -> None:
        """Adds the next block to the manifest. A block of only bad records has no shard."""
        shards = self.manifest["shards"]
        if shard is not None and shards and value_dtypes(shard) != value_dtypes(shards[0]):
            raise StoreError(
                f"The rows now come as {shard['dtypes']}, but the store has "
                f"{shards[0]['dtypes']}. Run the model in the same dtype as before."
            )
        changes: dict[str, Any] = {"read": block.checkpoint}
        if block.rejects:
            lines = [{"format_version": 1} | reject for reject in block.rejects]
            changes["rejects_bytes"] = manifest.append(self.folder / manifest.REJECTS, lines)
            changes["rejected"] = self.manifest["rejected"] + len(block.rejects)
        if block.warnings:
            changes["warnings"] = tally.joined(self.manifest["warnings"], block.warnings)
        manifest.commit(self.folder, self.manifest, shard, changes)

    @contextlib.contextmanager
    def finishing(self) -> Iterator[None]:
        """Completes the store after the block. If bad input stops that, the manifest says so."""
        try:
            yield
            if not self.manifest["shards"]:
                count = self.manifest["rejected"]
                where = f" See {self.folder / manifest.REJECTS}." if count else ""
                raise InputError(f"The input has no usable record, and {count:,} bad ones.{where}")
        except InputError:
            self._save(stopped_at_bad_input=True)
            raise
        self._delete_leftovers()
        repeats = tally.repeated_ids(self.folder, self.manifest)
        self._save(complete=True, warnings=tally.joined(self.manifest["warnings"], repeats))

    def _check_settings(self, earlier: manifest.Manifest, settings: dict[str, Any]) -> None:
        before = earlier["settings"]
        for name in settings:
            if settings[name] != before.get(name):
                flag = name if name in _NOT_FLAGS else f"--{name.replace('_', '-')}"
                change = f"was begun with {flag} {before.get(name)!r}, not {settings[name]!r}."
                if earlier["complete"] or name not in _CHANGEABLE_FLAGS:
                    raise StoreError(
                        f"{self.folder} {change} Use the same settings, or a new folder."
                    )
                self.changed_flags += f" It {change}"

    def _check_inputs(
        self, earlier: manifest.Manifest, inputs: list[dict[str, Any]], left_out: Iterable[str]
    ) -> None:
        # After a stop at a bad record, the user may edit the input. `resume` checks what is stored.
        if inputs == earlier["inputs"] or earlier["stopped_at_bad_input"]:
            return
        # An unfinished dump may also lose the files that are left out, as by --exclude.
        within = (each for path in map(Path, left_out) for each in (path, *path.glob("**/*")))
        excused = {path.name for path in within}
        kept = [each for each in earlier["inputs"] if each in inputs or each["name"] not in excused]
        if inputs == kept and not earlier["complete"]:
            return
        odd = [
            each["name"]
            for each in (*inputs, *earlier["inputs"])
            if (each in inputs) != (each in earlier["inputs"])
        ]
        raise StoreError(
            f"The input has changed since {self.folder} was begun "
            f"({odd[0] if odd else 'the order of its files'}). Restore it, or use a new folder."
        )

    def _save(self, **changes: Any) -> None:
        manifest.write(self.folder, self.manifest | changes)
        self.manifest |= changes

    def _delete_leftovers(self) -> None:
        """Deletes the shards that were never committed, half-written files and an old plan."""
        listed = {shard["file"] for shard in self.manifest["shards"]}
        for name in os.listdir(self.folder):
            if _LEFTOVER.fullmatch(name) and name not in listed:
                (self.folder / name).unlink(missing_ok=True)
        shutil.rmtree(self.folder / _PLAN, ignore_errors=True)
