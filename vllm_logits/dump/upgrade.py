"""Carries on a dump that was begun in format version 1."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from vllm_logits.dump.blocks import Cutter, Encode
from vllm_logits.dump.examples import Example
from vllm_logits.dump.items import BadRecord, Item
from vllm_logits.store import Record, Store, StoreError, manifest


def pass_stored(store: Store, cutter: Cutter, encode: Encode) -> Example | None:
    """Checks that the input still gives the stored records their tokens and rows.

    Returns the first record's example.
    """
    records: Iterator[Record] = iter(store)
    expected, first, rejects, stray = next(records, None), None, _rejects(store), ""
    for number, item in enumerate(cutter.take(store.manifest["read"]["items"])):
        with contextlib.suppress(BadRecord):
            if expected is not None and _is_same(example := encode(item, number, {}), expected):
                expected, first = next(records, None), first or example
                continue
        if not any(_is_reject(item, reject) for reject in rejects):
            stray = f"it lacks line {item.line} of {item.file}"
            break
    if expected is not None:
        stray = f"its record {expected.id!r} would now have other tokens or rows"
    if stray:
        raise StoreError(
            f"{store.path} was begun by an earlier release, and {stray}: the input has changed, or "
            "this release reads it differently. Dump into a new folder. "
            "open_store(path, partial=True) reads this one."
        )
    return first


def _rejects(store: Store) -> Iterator[dict[str, Any]]:
    if store.manifest["rejected"] and (path := store.path / manifest.REJECTS).exists():
        with path.open("rb") as lines:
            yield from map(json.loads, itertools.islice(lines, store.manifest["rejected"]))


def _is_reject(item: Item, reject: dict[str, Any]) -> bool:
    same_place = (Path(item.file).name, item.line) == (Path(reject["file"]).name, reject["line"])
    return same_place or item.value == reject["record"]


def _is_same(example: Example, record: Record) -> bool:
    return (
        example.id == record.id
        and torch.equal(torch.from_numpy(example.token_ids).long(), record.token_ids)
        and torch.equal(torch.from_numpy(example.positions).long(), record.logits.positions)
    )
