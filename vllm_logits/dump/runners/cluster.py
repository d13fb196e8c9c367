"""Scores on several engines, with Ray Data. The store's folder must be shared by all nodes.

The driver first tokenizes the corpus into one file for each block. Replicas turn those files into
shards, in any order, and the driver commits the shards in order. If a replica dies, another scores
its block again. A shard's name holds its checksum, so two tries never overwrite each other.
"""

import contextlib
import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import ray
import ray.data

from vllm_logits.dump.blocks import Block
from vllm_logits.dump.examples import Example, Scorer
from vllm_logits.dump.readers.items import Item
from vllm_logits.dump.runners import pipeline
from vllm_logits.dump.writer import PLAN
from vllm_logits.scoring.backend import Backend

_TRIES = 6


class Replica:
    """A Ray actor with one engine. It takes the numbers of blocks, and writes their shards."""

    def __init__(self, start: Callable[[], Scorer], folder: Path, count: int) -> None:
        _count_try(folder, "starts", count * _TRIES, "Replicas keep dying")
        self._score, self._folder = start(), folder

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        done = []
        for number in batch["number"].tolist():
            block = _load(self._folder, number)
            _count_try(self._folder, str(number), _TRIES, f"Block {number} keeps killing replicas")
            results = list(self._score(block.examples))
            tokens = sum(map(pipeline.num_tokens, block.examples, results))
            shard = pipeline.write_shard(self._folder, block, results)
            offset = block.examples[-1].item.offset if block.examples else None
            done.append(json.dumps([vars(block) | {"examples": []}, shard, offset, tokens]))
        return {"done": done}


def run(
    work: pipeline.Work, start: Callable[[], Backend], replicas: int | None, gpus_each: int
) -> None:
    """Scores the blocks. Each replica calls `start` once. Without GPUs, `gpus_each` is 0."""
    blocks, prepare, folder, commit, advance = work
    folder = folder.absolute()
    (folder / PLAN).mkdir()
    numbers = [_save(folder, block) for block in blocks]
    ray.init(ignore_reinit_error=True, include_dashboard=False)
    try:
        replicas = _fit(replicas, gpus_each)
        rows = [{"number": number} for number in numbers]
        items = ray.data.from_items(rows, override_num_blocks=len(rows))
        # Ray would end the run after 30 minutes without a result, and a shard can take longer.
        items.context.execution_no_progress_timeout_s = -1
        results = items.map_batches(
            Replica,
            batch_size=1,
            fn_constructor_args=(lambda: prepare(start()), folder, replicas),
            compute=ray.data.ActorPoolStrategy(size=replicas, max_tasks_in_flight_per_actor=2),
            num_cpus=0 if gpus_each else 1,
            num_gpus=gpus_each,
        )
        finished, expected = {}, numbers[0]
        for row in results.iter_rows():
            outcome = json.loads(row["done"])
            finished[outcome[0]["number"]] = outcome
            while expected in finished:
                block, shard, offset, tokens = finished.pop(expected)
                commit(Block(**block), shard)
                if tokens:
                    advance(offset, tokens)
                expected += 1
        if expected <= numbers[-1]:
            raise RuntimeError(f"Ray ended without block {expected}. Run the same command again.")
    finally:
        ray.shutdown()


def _fit(replicas: int | None, gpus_each: int) -> int:
    """Returns how many replicas to start. Ray would wait for ever for one that has no room."""
    kind, each = ("GPU", gpus_each) if gpus_each else ("CPU", 1)
    have = [node["Resources"].get(kind, 0) for node in ray.nodes() if node["Alive"]]
    room = int(sum(count // each for count in have))  # A replica cannot span two nodes.
    replicas = replicas or (max(1, room) if gpus_each else 1)
    if replicas > room:
        fix = "Lower --replicas, or add nodes" if room else "Use fewer for each, or larger nodes"
        raise ValueError(
            f"Ray has room for {room} replicas, not {replicas}: each needs {each} {kind}s on one "
            f"node, and its nodes have {', '.join(f'{count:g}' for count in have)}. {fix}."
        )
    return replicas


def _count_try(folder: Path, name: str, most: int, failure: str) -> None:
    """Counts a try in a file, and fails after `most`. Ray itself would keep trying for ever."""
    path = folder / PLAN / f"{name}.tries"
    with contextlib.suppress(FileNotFoundError), path.open("ab") as file:
        file.write(b".")
        if file.tell() > most:
            raise RuntimeError(
                f"{failure}. Look in Ray's log for the cause, such as lack of memory."
            )


def _save(folder: Path, block: Block) -> int:
    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.tolist()
        return vars(value) if dataclasses.is_dataclass(value) else repr(value)

    text = json.dumps({"format_version": 3, "block": block}, default=plain)
    (folder / PLAN / f"{block.number}.json").write_text(text)
    return block.number


def _load(folder: Path, number: int) -> Block:
    try:
        plain = json.loads((folder / PLAN / f"{number}.json").read_bytes())["block"]
    except FileNotFoundError:
        raise OSError(
            f"This node cannot see {folder}. Use a folder that all nodes share."
        ) from None
    for each in plain["examples"]:
        each["item"] = Item(**each["item"])
        each |= {name: np.array(each[name], np.int32) for name in ("token_ids", "positions")}
    return Block(**plain | {"examples": [Example(**each) for each in plain["examples"]]})
