"""Scores on several engines, with Ray Data. The store's folder must be shared by all nodes.

The driver first tokenizes the corpus into one file for each block. Replicas turn those into
shards, in any order, and the driver alone commits them, in order. A block whose replica dies is
done again: a shard's name has its checksum, so two tries never collide.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import ray
import ray.data

from vllm_logits.dump import pipeline
from vllm_logits.dump.blocks import Block
from vllm_logits.dump.examples import Example
from vllm_logits.dump.items import Item
from vllm_logits.dump.writer import PLAN

_TRIES = 5
_ARRAYS = ("token_ids", "positions")


class Replica:
    def __init__(self, start: Callable[[], pipeline.Scorer], folder: Path) -> None:
        self._score, self._folder = start(), folder

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        done = []
        for number in batch["number"].tolist():
            block = _load(self._folder, number)
            results = list(self._score(block.examples))
            lengths = list(map(pipeline.num_tokens, block.examples, results))
            shard = pipeline.write_shard(self._folder, block, results)
            done.append(json.dumps([number, shard, lengths, block.rejects, block.warnings]))
        return {"done": done}


def run(
    blocks: Iterator[Block],
    start: Callable[[], pipeline.Scorer],
    folder: Path,
    commit: pipeline.Commit,
    advance: pipeline.Advance,
    replicas: int | None,
    gpus_each: int,
) -> None:
    """`start` runs once in each replica. Without GPUs, `gpus_each` is 0."""
    folder = folder.absolute()
    (folder / PLAN).mkdir()
    numbers = [_save(folder, block) for block in blocks]
    if not numbers:
        return
    ray.init(ignore_reinit_error=True, include_dashboard=False)
    try:
        replicas = _fit(replicas, gpus_each)
        items = ray.data.from_items(
            [{"number": n} for n in numbers], override_num_blocks=len(numbers)
        )
        results = items.map_batches(
            Replica,
            batch_size=1,
            fn_constructor_args=(start, folder),
            compute=ray.data.ActorPoolStrategy(size=replicas, max_tasks_in_flight_per_actor=2),
            num_cpus=0 if gpus_each else 1,
            num_gpus=gpus_each,
            max_restarts=_TRIES,
            max_task_retries=_TRIES,
        )
        finished, expected = {}, numbers[0]
        for row in results.iter_rows():
            number, *outcome = json.loads(row["done"])
            finished[number] = outcome
            while expected in finished:
                block = _load(folder, expected)
                shard, lengths, block.rejects, block.warnings = finished.pop(expected)
                commit(block, shard)
                for example, length in zip(block.examples, lengths, strict=True):
                    advance(example, length)
                expected += 1
        if expected <= numbers[-1]:
            raise RuntimeError(f"Ray ended without block {expected}. Run the same command again.")
    finally:
        ray.shutdown()


def _fit(replicas: int | None, gpus_each: int) -> int:
    """Ray would wait for ever for replicas that have no room."""
    kind = "GPU" if gpus_each else "CPU"
    have = ray.cluster_resources().get(kind, 0)
    room = int(have // max(1, gpus_each))
    replicas = replicas or (max(1, room) if gpus_each else 1)
    if replicas > room:
        raise ValueError(
            f"{replicas} replicas need more {kind}s than Ray's {have:g}. Lower --replicas, or "
            "add nodes."
        )
    return replicas


def _save(folder: Path, block: Block) -> int:
    examples = [
        vars(each) | {"item": vars(each.item)} | {n: getattr(each, n).tolist() for n in _ARRAYS}
        for each in block.examples
    ]
    plain = vars(block) | {"examples": examples, "format_version": 2}
    (folder / PLAN / f"{block.number}.json").write_text(json.dumps(plain, default=repr))
    return block.number


def _load(folder: Path, number: int) -> Block:
    try:
        plain = json.loads((folder / PLAN / f"{number}.json").read_bytes())
    except FileNotFoundError:
        raise OSError(
            f"This node cannot see {folder}. Use a folder that all nodes share."
        ) from None
    examples = [
        Example(
            **each
            | {"item": Item(**each["item"])}
            | {n: np.array(each[n], np.int32) for n in _ARRAYS}
        )
        for each in plain["examples"]
    ]
    return Block(number, examples, plain["rejects"], plain["warnings"], plain["checkpoint"])
