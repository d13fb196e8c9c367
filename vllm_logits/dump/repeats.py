"""Finds the records of a store that share an id."""

from pathlib import Path

import numpy as np

from vllm_logits.dump.tally import Tally
from vllm_logits.store import manifest
from vllm_logits.store.shard import Shard


def of_ids(folder: Path, stored: manifest.Manifest) -> Tally:
    """By their hashes, which take 8 bytes a record. An export makes 7 and "7" the same."""
    hashes, done = np.empty(manifest.total(stored, "records"), np.int64), 0
    for entry in stored["shards"]:
        ids = Shard(folder, entry).ids()
        hashes[done : (done := done + len(ids))] = [hash(str(each)) for each in ids]
    hashes.sort()
    if not len(repeats := hashes[1:][hashes[1:] == hashes[:-1]]):
        return {}
    repeated = set(repeats.tolist())
    every_id = (each for entry in stored["shards"] for each in Shard(folder, entry).ids())
    first = next(each for each in every_id if hash(str(each)) in repeated)
    return {"An earlier record has the same id": {"count": len(repeats), "first": f"id {first!r}"}}
