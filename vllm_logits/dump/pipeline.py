"""Keeps a scorer full: one thread reads ahead of it, and another writes behind it."""

import collections
import concurrent.futures
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch

from vllm_logits.dump.blocks import Block
from vllm_logits.dump.examples import Example
from vllm_logits.logits import Logits
from vllm_logits.store import Record, shard

# Takes examples as it has room for them, and yields their rows in the same order.
Scorer = Callable[[Iterable[Example]], Iterator[Logits]]
Commit = Callable[[Block, dict[str, Any] | None], None]

_UNWRITTEN_BYTES = 64 << 20  # past this, a slow disk holds back the engine


def run(
    blocks: Iterator[Block],
    score: Scorer,
    folder: Path,
    commit: Commit,
    advance: Callable[[Example], None],
) -> None:
    """If reading fails, the blocks before the failure are still finished."""
    begun: SimpleQueue[Block | None] = SimpleQueue()
    scored: SimpleQueue[Logits | None] = SimpleQueue()
    waiting: collections.deque[Example] = collections.deque()
    failures: list[Exception] = []

    def examples(reader: ThreadPoolExecutor) -> Iterator[Example]:
        ahead = reader.submit(next, blocks, None)
        try:
            while (block := ahead.result()) is not None:
                ahead = reader.submit(next, blocks, None)
                begun.put(block)
                waiting.extend(block.examples)
                yield from block.examples
        except Exception as error:
            failures.append(error)

    def write() -> None:
        results = iter(scored.get, None)
        for block in iter(begun.get, None):
            commit(
                block, write_shard(folder, block, itertools.islice(results, len(block.examples)))
            )

    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        writing = writer.submit(write)
        try:
            for rows in score(examples(reader)):
                scored.put(rows)
                advance(waiting.popleft())
                size = sum(array.nbytes for array in rows.arrays().values())
                while (scored.qsize() - 1) * size > _UNWRITTEN_BYTES and not writing.done():
                    concurrent.futures.wait([writing], 0.01)
                if writing.done():
                    break
        finally:
            begun.put(None)
            scored.put(None)
        writing.result()
    if failures:
        raise failures[0]


def write_shard(folder: Path, block: Block, results: Iterable[Logits]) -> dict[str, Any] | None:
    examples = block.examples
    outlines = [shard.Outline(e.id, len(e.token_ids), e.stop - e.start, e.start) for e in examples]
    records = (
        Record(example.id, torch.from_numpy(example.token_ids), example.wanted(rows))
        for example, rows in zip(examples, results, strict=True)
    )
    return shard.write(folder, block.number, outlines, records) if examples else None
