"""Checks that a store's records are those that this run would write, before it is continued.

Each item that earlier runs have read is tokenized again, and compared with its stored record. That
finds a change in the input, in the chat template, or in how this release reads either of them.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from vllm_logits.dump.blocks import Encoded
from vllm_logits.dump.examples import Example, Scorer, add_to_checksum, record_of
from vllm_logits.dump.readers.items import BadRecord, Item
from vllm_logits.dump.runners import scorer, sparse
from vllm_logits.dump.task import Task
from vllm_logits.scoring import identity
from vllm_logits.scoring.backend import Backend
from vllm_logits.store import Record, Store, StoreError, manifest
from vllm_logits.store.shard import Outline, Shard

_ROWS_TO_COMPARE = 48  # Over this many rows, rounding errors average out.


def check_records(store: Store, encoded: Iterable[Encoded], changed_flags: str) -> list[Example]:
    """Checks the store against the items that earlier runs read. Returns the first few examples."""
    items, was_skipped, first, rows = iter(encoded), _skipped_by(store), [], 0
    settings = store.manifest["settings"]

    def refuse(difference: str) -> NoReturn:
        raise StoreError(
            f"{store.path} cannot be continued: {difference}. The input or the chat template has "
            f"changed, or this release reads it differently.{changed_flags} Restore that, or dump "
            "into a new folder. open_store(path, partial=True) reads this one."
        )

    def find(stored: Outline) -> Example:
        for item, result, _ in items:
            if isinstance(result, Example) and _is_same(result, stored, settings):
                return result
            if not was_skipped(item, result):
                why = f" ({result})" if isinstance(result, BadRecord) else ""
                what = "tokens or rows" + ", or other fields" * bool(stored.fields)
                refuse(
                    f"its record {stored.id!r} would now have other {what}, from {item.place}{why}"
                )
        refuse(f"its record {stored.id!r} is no longer in the input")

    for entry in store.manifest["shards"]:
        checksum, shard = hashlib.sha256(), Shard(store.path, entry)
        for stored in shard.outlines():
            example = find(stored)
            if settings.get("sparse"):
                add_to_checksum(checksum, example)
            first += [example] * (rows < _ROWS_TO_COMPARE)
            rows += len(example.positions)
        # A sparse store keeps no tokens, but each shard has a checksum of them.
        if settings.get("sparse") and checksum.hexdigest() != entry.get("tokens_sha256"):
            refuse(f"its records from {shard.ids()[0]!r} on would now have other tokens or rows")
    for item, result, _ in items:
        if not was_skipped(item, result):
            refuse(f"it lacks {item.place}")
    return first


def check_model(
    store: Store, backend: Backend, now: identity.Observed, task: Task, first: list[Example]
) -> None:
    """Checks that `backend` runs the model that wrote the store.

    If the manifest has no observations of that model, the first records are scored again instead.
    """
    if store.manifest.get("observed"):
        return check_same_model(store.manifest["observed"], now)
    old = [store[index] for index in range(len(first))]
    if task.generate:  # An answer would be sampled anew, so the stored one is scored in its place.
        first = list(map(_with_answer, first, old))
        task = dataclasses.replace(task, generate=None, window=backend.max_model_len - 1)
    score: Scorer = functools.partial(scorer.run, backend, task)
    if task.sparse:
        score = sparse.with_vectors(score, task.sparse, [], store.path)
    new = list(map(record_of, score(first)))
    was, head_id = old[0].logits.head_id, new[0].logits.head_id
    _refuse_if(None if head_id == was else f"its head_id is {head_id}, and was {was}")
    for a, b in zip(_values(old), _values(new), strict=True):
        _refuse_if(identity.difference_in_values(a, b, now["dtype"]))


def _with_answer(example: Example, stored: Record) -> Example:
    ids, positions = stored.token_ids.int().numpy(), stored.logits.positions.numpy()
    return dataclasses.replace(example, token_ids=ids, positions=positions)


def _values(records: list[Record]) -> Iterator[torch.Tensor]:
    """Yields each array, joined over the records, that rounding changes only a little."""
    arrays = ("hidden", "residuals", "target_logits", "logsumexp")
    for name in (*(f"logits.{array}" for array in arrays), "sparse.weights"):
        with contextlib.suppress(AttributeError):  # The store does not have this array.
            yield torch.cat([attrgetter(name)(x).float().nan_to_num().flatten() for x in records])


def check_same_model(earlier: identity.Observed, now: identity.Observed) -> None:
    _refuse_if(identity.difference(earlier, now))


def _refuse_if(difference: str | None) -> None:
    if difference is not None:
        raise StoreError(
            f"The engine does not run the model that this store was begun with: {difference}. "
            "Run the same weights in the same dtype, or use a new folder."
        )


def _is_same(example: Example, stored: Outline, settings: dict[str, Any]) -> bool:
    if json.dumps(example.fields) != json.dumps(stored.fields):  # As text, NaN equals NaN.
        return False
    if example.id != stored.id or settings.get("sparse"):
        return example.id == stored.id
    ids, positions = stored.token_ids, example.positions
    if settings.get("generate"):  # The answer follows the prompt, and may have ended early.
        ids, positions = ids[: len(example.token_ids)], positions[: len(stored.positions)]
    if (mask := stored.loss_mask) is not None and (
        example.loss_mask is None or not np.array_equal(mask, example.loss_mask)
    ):
        return False
    return np.array_equal(ids, example.token_ids) and np.array_equal(positions, stored.positions)


def _skipped_by(store: Store) -> Callable[[Item, Example | BadRecord], bool]:
    """Returns a test of whether an earlier run skipped an item, and it has not been corrected."""
    values, places = set(), set()  # These hold only hashes, as there may be many bad records.
    with contextlib.suppress(FileNotFoundError), (store.path / manifest.REJECTS).open("rb") as file:
        for reject in map(json.loads, itertools.islice(file, store.manifest["rejected"])):
            values.add(hash(json.dumps(reject["record"])))
            places.add(hash((Path(reject["file"]).name, reject["line"])))

    def was_skipped(item: Item, result: Example | BadRecord) -> bool:
        if hash(json.dumps(item.value, default=repr)) in values:
            return True
        return isinstance(result, BadRecord) and hash((Path(item.file).name, item.line)) in places

    return was_skipped
