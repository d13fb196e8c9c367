"""Tokenizes and scores on a Ray cluster. The store's folder must be shared by all nodes.

The driver reads the corpus, and a pool of tokenizers encodes it a little ahead of the replicas. The
driver groups the examples into the same blocks as without Ray. Replicas turn those into shards, in
any order, and the driver commits the shards in order. If a replica dies, another scores its block
again. A shard's name holds its checksum, so two tries never overwrite each other.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import ray

from vllm_logits.dump import blocks
from vllm_logits.dump.blocks import Block, Encoded, Numbered
from vllm_logits.dump.encoder import ItemEncoder
from vllm_logits.dump.examples import Scorer
from vllm_logits.dump.model_info import ModelInfo
from vllm_logits.dump.readers.items import Item
from vllm_logits.dump.runners import pipeline, ray_stream
from vllm_logits.scoring.backend import Backend
from vllm_logits.store import manifest

# A tokenizer takes a *parcel* of items at a time, which is about half a second of work.
_PARCEL_CHARS, _PARCEL_ITEMS = 1 << 18, 1024
_TOKENIZERS_FOR_EACH_REPLICA = 4  # One keeps up with it. The others speed up a resumed run's check.

Parcel = list[tuple[int, Item]]


class Tokenizer(ray_stream.Actor):
    """An actor that encodes parcels. Ray shows an actor under the name of its class."""


class Replica(ray_stream.Actor):
    """An actor with one engine, which turns blocks into shards."""


@dataclasses.dataclass
class Cluster(contextlib.AbstractContextManager["Cluster"]):
    """A connection to Ray, for one dump.

    Attributes:
        load_model_info: Each tokenizer calls this once, to get the model's own encoder.
        start_engine: Each replica calls this once.
        replicas: How many replicas to run. None means all that fit.
        gpus_each: The GPUs of one replica, or 0 on the CPU fallback.
    """

    load_model_info: Callable[[], ModelInfo]
    start_engine: Callable[[], Backend]
    replicas: int | None
    gpus_each: int

    def __enter__(self) -> "Cluster":
        ray.init(ignore_reinit_error=True, include_dashboard=False)
        return self

    def __exit__(self, *exception: object) -> None:
        ray.shutdown()

    def encode_all(self, encoder: ItemEncoder, items: Numbered) -> Generator[Encoded, None, None]:
        """Encodes the items in order, as `blocks.encode_here` does."""
        most = _TOKENIZERS_FOR_EACH_REPLICA * _fit(self.replicas, self.gpus_each)
        count = max(1, min(most, int(ray.cluster_resources().get("CPU", 0)) // 2))
        load, task, date = self.load_model_info, encoder.task, encoder.date
        # A tokenizer has no GPU, so the facts that may depend on one are the driver's.
        dtype, length = encoder.model.dtype, encoder.model.max_model_len

        def start() -> Callable[[Parcel], Any]:
            model = dataclasses.replace(load(), dtype=dtype, max_model_len=length)
            return functools.partial(_encode, ItemEncoder(model, task, date))

        # A tokenizer claims no CPU, so that it never takes the place of a replica.
        results = ray_stream.mapped(_parcels(items), Tokenizer, start, count, num_cpus=0)
        with contextlib.closing(results):
            for encoded, failures in results:
                yield from encoded
                if failures:
                    raise failures[0]

    def run(self, work: pipeline.Work) -> None:
        """Scores the blocks, and commits them."""
        todo, prepare, folder, compress, commit, advance = work
        count, start_engine = _fit(self.replicas, self.gpus_each), self.start_engine

        def start() -> Callable[[Block], Any]:
            if not (folder / manifest.NAME).exists():
                raise OSError(f"This node cannot see {folder}. Use a folder that all nodes share.")
            return functools.partial(_score, prepare(start_engine()), folder, compress)

        resources = {"num_cpus": 0 if self.gpus_each else 1, "num_gpus": self.gpus_each}
        jobs = ((f"shard {block.number}", block) for block in todo)
        results = ray_stream.mapped(jobs, Replica, start, count, **resources)
        with contextlib.closing(results):
            for block, shard, offset, tokens in results:
                commit(block, shard)
                if tokens:
                    advance(offset, tokens)


def _parcels(items: Numbered) -> Iterator[tuple[str, Parcel]]:
    """Names groups of items. If reading fails, the items before the failure still make a parcel."""
    failures: list[Exception] = []
    left = blocks.until_failure(items, failures)
    while True:
        parcel, size = Parcel(), 0
        for number, item in itertools.islice(left, _PARCEL_ITEMS):
            parcel.append((number, item))
            if (size := size + len(str(item.value))) >= _PARCEL_CHARS:
                break
        if not parcel:
            break
        yield f"the records from {parcel[0][1].place}", parcel
    if failures:
        raise failures[0]


def _encode(encoder: ItemEncoder, parcel: Parcel) -> tuple[list[Encoded], list[Exception]]:
    failures: list[Exception] = []
    return list(blocks.until_failure(blocks.encode_here(encoder, iter(parcel)), failures)), failures


def _score(score: Scorer, folder: Path, compress: bool, block: Block) -> tuple[Any, ...]:
    """Returns the block without its examples, its shard, and the arguments of `Work.advance`."""
    results = list(score(block.examples))
    tokens = sum(map(pipeline.num_tokens, block.examples, results))
    shard = pipeline.write_shard(folder, block, results, compress)
    offset = block.examples[-1].item.offset if block.examples else None
    return dataclasses.replace(block, examples=[]), shard, offset, tokens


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
