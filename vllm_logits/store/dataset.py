"""A store, as a torch `Dataset`."""

import bisect
import dataclasses
import functools
import itertools
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vllm_logits.arrays import AGGREGATES
from vllm_logits.files import FilePath
from vllm_logits.head import Head
from vllm_logits.logits import NO_TARGET, Logits, aggregates
from vllm_logits.store import joining, manifest
from vllm_logits.store.record import Record, StoreError
from vllm_logits.store.shard import Outline, Shard, id_hash


def open_store(path: FilePath | Iterable[FilePath], partial: bool = False) -> "Store":
    """Opens a store, such as `vllm-logits dump` writes, or several of one model and view as one.

    `partial` accepts an unfinished store.
    """
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not paths:
        raise StoreError("The list of stores is empty. Give at least one folder.")
    return Store(list(map(Path, paths)), partial)


class Store(torch.utils.data.Dataset[Record]):
    """A store's records, in input order. A damaged file raises a ValueError that names it.

    Attributes:
        path: The store's folder. Of several stores, it is that of the first.
        manifest: The contents of manifest.json. See `joining.joined` for several stores.
    """

    def __init__(self, folders: list[Path], partial: bool) -> None:
        manifests = [_checked_manifest(folder, partial) for folder in folders]
        self.path, self.manifest = folders[0].absolute(), joining.joined(folders, manifests)
        pairs = zip(map(Path.absolute, folders), manifests, strict=True)
        self._folder_of_shard = [folder for folder, own in pairs for _ in own["shards"]]
        counts = (entry["records"] for entry in self.manifest["shards"])
        self._firsts = [0, *itertools.accumulate(counts)]
        self._shards: dict[int, Shard] = {}

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Record:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"Record {index} is outside these {len(self)} records.")
        number = bisect.bisect_right(self._firsts, index % len(self)) - 1
        return self._shard(number).record(index % len(self) - self._firsts[number])

    def __iter__(self) -> Iterator[Record]:
        return map(self.__getitem__, range(len(self)))

    def get(self, record_id: str | int) -> Record:
        """Returns the record with this id. The first call reads the ids of all the records.

        Raises:
            KeyError: No record has this id.
            ValueError: Several have it.
        """
        hashes, indexes = self._by_id
        first, stop = (hashes.searchsorted(id_hash(record_id), side) for side in ("left", "right"))
        found = (i for i in indexes[first:stop].tolist() if str(self[i].id) == str(record_id))
        match list(itertools.islice(found, 2)):
            case [index]:
                return self[index]
            case [index, other]:
                raise StoreError(
                    f"Records {index} and {other} both have the id {record_id!r}. Take one by its "
                    "number, or dump with an --id-column that tells them apart."
                )
        raise KeyError(f"No record of {self.path} has the id {record_id!r}.")

    def __repr__(self) -> str:
        settings = self.manifest["settings"]
        return f"Store(records={len(self)}, model={settings['model']!r}, view={settings['view']})"

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what was read from the files, which a DataLoader's worker reads again."""
        kept = {name: x for name, x in vars(self).items() if name not in ("head", "_by_id")}
        return kept | {"_shards": {}}

    @functools.cached_property
    def head(self) -> Head | None:
        """The LM head that belongs to the stored hidden states or residuals, if there are any."""
        if not (view := self.manifest["settings"]["view"]).keys() & {"hidden", "layers"}:
            return None
        if not (file := self.path / manifest.HEAD).is_file():
            command = "vllm-logits head" + " --lens" * ("layers" in view)
            raise StoreError(f"The head {file} is missing. Write it with `{command}`.")
        return Head.load(file)

    @functools.cached_property
    def background(self) -> torch.Tensor | None:
        """The `[V]` background of a sparse store, to pass to `transforms.sparse_vectors`."""
        if not self.manifest["settings"].get("sparse"):
            return None
        return Logits.load(self.path / manifest.BACKGROUND).pooled

    def outlines(self) -> Iterator[Outline]:
        """Yields each record without its logits, which is far quicker than reading it."""
        for number in range(len(self.manifest["shards"])):
            yield from self._shard(number).outlines()

    def verify(self) -> None:
        """Reads every shard in full, and checks it against its checksum."""
        for number in range(len(self.manifest["shards"])):
            self._shard(number).verify()

    @staticmethod
    def collate(records: Sequence[Record]) -> dict[str, Any]:
        """Returns the records as a batch, padded on the right with id 0.

        `logits` has the records' rows one after the other, and `row_mask` marks their positions
        in `input_ids`, so that `student(input_ids).logits[row_mask]` lines up with it. `labels`
        has the tokens that those rows predict, in place and with -100 elsewhere, as transformers'
        models take them.
        """
        listed: dict[str, Any] = {"id": [record.id for record in records]}
        if any(record.fields for record in records):
            listed["fields"] = [record.fields for record in records]
        if records[0].sparse is not None:
            return listed | {"sparse": [record.sparse for record in records]}
        tokens = torch.nn.utils.rnn.pad_sequence([r.token_ids for r in records], batch_first=True)
        lengths = torch.tensor([len(record.token_ids) for record in records])
        is_token = torch.arange(tokens.shape[1]) < lengths[:, None]
        has_row = torch.zeros_like(is_token)
        for own, record in zip(has_row, records, strict=True):
            own[record.logits.positions] = True
        is_predicted = torch.nn.functional.pad(has_row[:, :-1], (1, 0)) & is_token
        stacked = {
            name: torch.stack([getattr(record.logits, name) for record in records])
            for name in aggregates(records[0].logits)
        }
        if masks := [record.loss_mask for record in records if record.loss_mask is not None]:
            stacked["loss_mask"] = torch.nn.utils.rnn.pad_sequence(masks, batch_first=True)
        dropped: dict[str, Any] = dict.fromkeys(AGGREGATES)
        return {
            **listed,
            "input_ids": tokens,
            "attention_mask": is_token.long(),
            "labels": tokens.where(is_predicted, NO_TARGET),
            "row_mask": has_row,
            "logits": Logits.concat(dataclasses.replace(r.logits, **dropped) for r in records),
        } | stacked

    @functools.cached_property
    def _by_id(self) -> tuple[np.ndarray, np.ndarray]:
        """The hashes of the ids in ascending order, and the index of each one's record."""
        shards = map(self._shard, range(len(self.manifest["shards"])))
        hashes = np.concatenate([np.zeros(0, np.int64), *(shard.id_hashes() for shard in shards)])
        return hashes[order := hashes.argsort(kind="stable")], order

    def _shard(self, number: int) -> Shard:
        if number not in self._shards:
            entry = self.manifest["shards"][number]
            self._shards[number] = Shard(self._folder_of_shard[number], entry)
        return self._shards[number]


def _checked_manifest(folder: Path, partial: bool) -> manifest.Manifest:
    stored = manifest.read(folder)
    if not (partial or stored["complete"]):
        raise StoreError(
            f"The dump into {folder} has not finished. Run the same command again, or pass "
            "partial=True to read what there is."
        )
    for entry in stored["shards"]:
        file = folder / entry["file"]
        if not file.is_file() or file.stat().st_size != entry["bytes"]:
            Shard(folder, entry)  # This raises an error that says what is wrong.
    return stored
