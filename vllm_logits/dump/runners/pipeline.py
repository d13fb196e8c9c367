"""Keeps a scorer full: one thread reads ahead of it, and another writes behind it."""

import collections
import concurrent.futures
import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch

from vllm_logits.dump import tally
from vllm_logits.dump.blocks import Block
from vllm_logits.dump.examples import Example, Scored, add_to_checksum
from vllm_logits.dump.readers.items import BadRecord
from vllm_logits.logits import Logits
from vllm_logits.store import shard

Result = Scored | BadRecord
# Takes examples as it has room for them, and yields their results in the same order.
Scorer = Callable[[Iterable[Example]], Iterator[Result]]
Commit = Callable[[Block, dict[str, Any] | None], None]
Advance = Callable[[Example, int], None]  # with the number of its tokens

NOT_FINITE = (
    "its rows hold NaN or infinity. If float16 overflowed, begin a new store with bfloat16 as "
    "--dtype and --store-dtype"
)
_CUT_OFF = "An answer was cut off by --generate or by the model's length"
_UNWRITTEN_BYTES = 64 << 20  # past this, a slow disk holds back the engine


def run(
    blocks: Iterator[Block],
    score: Scorer,
    folder: Path,
    commit: Commit,
    advance: Advance,
) -> None:
    """If reading fails, the blocks before the failure are still finished."""
    begun: SimpleQueue[Block | None] = SimpleQueue()
    scored: SimpleQueue[Result | None] = SimpleQueue()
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
            own = itertools.islice(results, len(block.examples))
            commit(block, write_shard(folder, block, own))

    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        writing = writer.submit(write)
        try:
            for result in score(examples(reader)):
                scored.put(result)
                example = waiting.popleft()
                advance(example, num_tokens(example, result))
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
    """With those that were generated."""
    stored = result.record.token_ids if isinstance(result, Scored) else ()
    return max(len(example.token_ids), len(stored))


def write_shard(folder: Path, block: Block, results: Iterable[Result]) -> dict[str, Any] | None:
    """Adds to the block's rejects and warnings what only scoring has shown."""
    records, checksum = [], hashlib.sha256()
    for example, result in zip(block.examples, results, strict=True):
        if isinstance(result, BadRecord):
            block.reject(example.item, result)
        elif not is_finite(result.record.logits):
            block.reject(example.item, BadRecord(NOT_FINITE))
        else:
            records.append(result.record)
            if result.record.sparse is not None:
                add_to_checksum(checksum, example)
            tally.add(block.warnings, example.item, {_CUT_OFF: ""} if result.was_cut else {})
    if not records:
        return None
    entry = shard.write(folder, block.number, records)
    # Sparse vectors are stored without their tokens, which resuming must check.
    return entry | ({} if records[0].sparse is None else {"tokens_sha256": checksum.hexdigest()})


def is_finite(rows: Logits) -> bool:
    """A logit may be -inf. The statistics show an overflow in the model, but not one in a cast."""
    for name, array in rows.arrays().items():
        is_watched = name in ("logsumexp", "hidden") or array.dtype == torch.float16
        if is_watched and array.numel():
            largest = array.abs().max() if name in ("logsumexp", "hidden") else array.max()
            if not largest < math.inf:
                return False
    return True
