"""Keeps one model busy: a thread reads the input ahead of it, and another writes the shards."""

import collections
import concurrent.futures
import dataclasses
import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch

from vllm_logits.dump import tally
from vllm_logits.dump.blocks import Block, until_failure
from vllm_logits.dump.examples import Example, Result, Scored, Scorer, add_to_checksum
from vllm_logits.dump.readers.items import BadRecord
from vllm_logits.logits import Logits
from vllm_logits.scoring.backend import Backend
from vllm_logits.store import shard

_NOT_FINITE = (
    "its rows hold NaN or infinity. If float16 overflowed, begin a new store with bfloat16 as "
    "--dtype and --store-dtype"
)
_CUT_OFF = "An answer was cut off by --generate or by the model's length"
_ALWAYS_FINITE = ("logsumexp", "hidden", "residuals")
_UNWRITTEN_BYTES = 64 << 20  # Once this much waits to be written, scoring waits for the disk.


class Work(NamedTuple):
    """What is left to do of a dump.

    Attributes:
        prepare: Makes the scorer for a running model. It can be pickled, for Ray.
        compress: Whether shards are compressed.
        commit: Takes each block in order, with its shard's entry for the manifest.
        advance: Takes the `Item.offset` up to which all is scored, and the tokens that this adds.
    """

    blocks: Iterator[Block]
    prepare: Callable[[Backend], Scorer]
    folder: Path
    compress: bool
    commit: Callable[[Block, dict[str, Any] | None], None]
    advance: Callable[[int, int], None]


def run(work: Work, backend: Backend) -> None:
    """Scores the blocks. If reading fails, the blocks before the failure are still committed."""
    blocks, prepare, folder, compress, commit, advance = work
    score = prepare(backend)
    begun: SimpleQueue[Block | None] = SimpleQueue()
    scored: SimpleQueue[Result | None] = SimpleQueue()
    waiting: collections.deque[Example] = collections.deque()
    failures: list[Exception] = []

    def examples(reader: ThreadPoolExecutor) -> Iterator[Example]:
        ahead = reader.submit(next, blocks, None)
        while (block := ahead.result()) is not None:
            ahead = reader.submit(next, blocks, None)
            begun.put(block)
            waiting.extend(block.examples)
            yield from block.examples

    def write() -> None:
        results = iter(scored.get, None)
        for block in iter(begun.get, None):
            own = itertools.islice(results, len(block.examples))
            commit(block, write_shard(folder, block, own, compress))

    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        writing = writer.submit(write)
        try:
            for result in score(until_failure(examples(reader), failures)):
                scored.put(result)
                example = waiting.popleft()
                advance(example.item.offset, num_tokens(example, result))
                most = 1 + _UNWRITTEN_BYTES / max(1, example.result_bytes)
                while scored.qsize() > most and not writing.done():
                    concurrent.futures.wait([writing], 0.01)
                if writing.done():
                    break
        finally:
            begun.put(None)
            scored.put(None)
        writing.result()
    if failures:
        raise failures[0]


def num_tokens(example: Example, result: Result) -> int:
    """Returns a record's number of tokens, including any that were generated."""
    stored = result.record.token_ids if isinstance(result, Scored) else ()
    return max(len(example.token_ids), len(stored))


def write_shard(
    folder: Path, block: Block, results: Iterable[Result], compress: bool
) -> dict[str, Any] | None:
    """Writes a block's records, and returns the shard's entry for the manifest, if it has any.

    The bad records and the warnings that scoring has revealed are added to the block.
    """
    records, checksum = [], hashlib.sha256()
    for example, result in zip(block.examples, results, strict=True):
        if isinstance(result, BadRecord):
            block.reject(example.item, result)
        elif not is_finite(result.record.logits):
            block.reject(example.item, BadRecord(_NOT_FINITE))
        else:
            records.append(dataclasses.replace(result.record, fields=example.fields))
            if result.record.sparse is not None:
                add_to_checksum(checksum, example)
            tally.add(block.warnings, example.item, {_CUT_OFF: ""} if result.was_cut else {})
    if not records:
        return None
    entry = shard.write(folder, block.number, records, compress)
    # A sparse store keeps no tokens, so a resumed run compares this checksum of them.
    return entry | ({} if records[0].sparse is None else {"tokens_sha256": checksum.hexdigest()})


def is_finite(rows: Logits) -> bool:
    """Whether the rows are free of overflow. A logit of -inf is legal.

    An overflow in the model shows in `_ALWAYS_FINITE`. One in a cast to float16 does not.
    """
    for name, array in rows.arrays().items():
        is_watched = name in _ALWAYS_FINITE or array.dtype == torch.float16
        if is_watched and array.numel():
            largest = array.abs().max() if name in _ALWAYS_FINITE else array.max()
            if not largest < math.inf:
                return False
    return True
