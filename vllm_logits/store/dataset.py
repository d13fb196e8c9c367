"""A store, as a torch `Dataset`."""

import bisect
import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from vllm_logits.arrays import AGGREGATES
from vllm_logits.files import FilePath
from vllm_logits.head import Head
from vllm_logits.logits import NO_TARGET, Logits, aggregates
from vllm_logits.store import manifest
from vllm_logits.store.record import Record, StoreError
from vllm_logits.store.shard import Shard


def open_store(path: FilePath, partial: bool = False) -> "Store":
    """Opens a store, such as `vllm-logits dump` writes. `partial` accepts an unfinished one."""
    return Store(Path(path), partial)


class Store(torch.utils.data.Dataset[Record]):
    """A store's records, in input order. A damaged file raises a ValueError that names it.

    Attributes:
        manifest: The contents of manifest.json.
    """

    def __init__(self, folder: Path, partial: bool) -> None:
        self.path, self.manifest = folder.absolute(), manifest.read(folder)
        if not (partial or self.manifest["complete"]):
            raise StoreError(
                f"The dump into {folder} has not finished. Run the same command again, or pass "
                "partial=True to read what there is."
            )
        entries = self.manifest["shards"]
        for entry in entries:
            file = folder / entry["file"]
            if not file.is_file() or file.stat().st_size != entry["bytes"]:
                Shard(folder, entry)  # This raises an error that says what is wrong.
        self._firsts = [0, *itertools.accumulate(entry["records"] for entry in entries)]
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

    def __repr__(self) -> str:
        settings = self.manifest["settings"]
        return f"Store(records={len(self)}, model={settings['model']!r}, view={settings['view']})"

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the head and the shards' headers, which a DataLoader's worker reads again."""
        kept = {name: value for name, value in vars(self).items() if name != "head"}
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
        if records[0].sparse is not None:
            return {"id": [r.id for r in records], "sparse": [r.sparse for r in records]}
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
            "id": [record.id for record in records],
            "input_ids": tokens,
            "attention_mask": is_token.long(),
            "labels": tokens.where(is_predicted, NO_TARGET),
            "row_mask": has_row,
            "logits": Logits.concat(dataclasses.replace(r.logits, **dropped) for r in records),
        } | stacked

    def _shard(self, number: int) -> Shard:
        if number not in self._shards:
            self._shards[number] = Shard(self.path, self.manifest["shards"][number])
        return self._shards[number]
