"""Counts a dump's warnings, by kind."""

from pathlib import Path
from typing import Any

import numpy as np

from vllm_logits.dump.readers.items import Item
from vllm_logits.store import manifest
from vllm_logits.store.shard import Shard, id_hash
from vllm_logits.tokens import Warnings

# This maps each kind of warning to the `count` of its records, and the place of the `first` one.
Tally = dict[str, dict[str, Any]]


def add(tally: Tally, item: Item, warnings: Warnings) -> None:
    for kind, detail in warnings.items():
        first = f"{item.place}: {detail}" if detail else item.place
        tally.setdefault(kind, {"count": 0, "first": first})["count"] += 1


def joined(earlier: Tally, later: Tally) -> Tally:
    both = {kind: dict(each) for kind, each in earlier.items()}
    for kind, each in later.items():
        both.setdefault(kind, each | {"count": 0})["count"] += each["count"]
    return both


def repeated_ids(folder: Path, stored: manifest.Manifest) -> Tally:
    """Counts the records whose id an earlier one has."""
    hashes = np.concatenate([Shard(folder, entry).id_hashes() for entry in stored["shards"]])
    hashes.sort()
    if not len(repeats := hashes[1:][hashes[1:] == hashes[:-1]]):
        return {}
    repeated = set(repeats.tolist())
    every_id = (each for entry in stored["shards"] for each in Shard(folder, entry).ids())
    first = next(each for each in every_id if id_hash(each) in repeated)
    return {"An earlier record has the same id": {"count": len(repeats), "first": f"id {first!r}"}}
