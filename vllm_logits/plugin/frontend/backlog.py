"""Holds the generated rows of recent steps, and then files those of all requests together.

Copying each request's row in each step would cost about as much as all of vLLM's own work on that
token. So a step's packet is only put aside. The packets are filed once an output needs its rows, or
once they take `_MOST_BYTES`, and each request then gets the rows of all those steps in one copy.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from vllm_logits.plugin.ipc.packet import Block, Packet

_MOST_BYTES = 2 << 20

# This maps a request's id to the number of tokens that the scheduler kept of it in one step.
Kept = dict[str, int]
# This stores some rows of a block with a request: it takes its id, the first row and the count.
Store = Callable[[Block, str, int, int], None]


class _KeptRows(NamedTuple):
    """A block, and how many of each segment's first rows belong to tokens that were kept."""

    block: Block
    counts: list[int]


class Backlog:
    """The packets of generated rows that one output processor has not filed yet."""

    def __init__(self, store: Store) -> None:
        self._store, self._bytes = store, 0
        self._packets: list[tuple[Packet, Kept]] = []

    def add(self, packet: Packet, kept: Kept) -> None:
        if self._bytes + len(packet.buffer) > _MOST_BYTES:
            self.file()  # A large packet is filed alone, since merging would copy it twice more.
        self._packets.append((packet, kept))
        self._bytes += len(packet.buffer)
        # Hidden states are filed at once, so a change of weights fails their request in time.
        if self._bytes > _MOST_BYTES or packet.header.weights is not None:
            self.file()

    def has_rows(self, request_id: str, part: str) -> bool:
        """Returns whether rows of this request are waiting. It looks at the newest ones first."""
        headers = (packet.header for packet, _ in reversed(self._packets))
        return any(header.part == part and request_id in header.request_ids for header in headers)

    def file(self) -> None:
        """Gives each request a row for each token that was kept. Rejected drafts have rows too."""
        if not self._packets:
            return
        packets, self._packets, self._bytes = self._packets, [], 0
        alike: dict[Hashable, list[_KeptRows]] = defaultdict(list)
        for packet, kept in packets:
            header = packet.header
            for block in packet.blocks():
                tokens = map(kept.get, block.request_ids, itertools.repeat(0))
                kind = header.part, header.head, header.weights, *block.row_bytes.items()
                alike[kind].append(_KeptRows(block, list(map(min, block.counts, tokens))))
        for steps in alike.values():
            block, counts = steps[0] if len(steps) == 1 else _merged(steps)
            segments = zip(block.request_ids, block.first_rows(), counts, strict=True)
            for request_id, row, count in segments:
                if count:
                    self._store(block, request_id, row, count)


def _merged(steps: list[_KeptRows]) -> _KeptRows:
    """Joins the kept rows into a block with one segment for each request, in the steps' order."""
    blocks, join = [step.block for step in steps], itertools.chain.from_iterable
    ids = list(join(block.request_ids for block in blocks))
    all_counts = np.fromiter(join(block.counts for block in blocks), int)
    kept_counts = np.fromiter(join(step.counts for step in steps), int)
    segment_of = dict(zip(dict.fromkeys(ids), itertools.count()))  # These are the new segments.
    owners = np.fromiter(map(segment_of.get, ids), int).repeat(all_counts)
    kept_ends = all_counts.cumsum() - all_counts + kept_counts
    rows = np.flatnonzero(np.arange(len(owners)) < kept_ends.repeat(all_counts))
    rows = rows[owners[rows].argsort(kind="stable")]

    arrays = {}
    for name, size in blocks[0].row_bytes.items():
        joined = np.frombuffer(b"".join([block.arrays[name] for block in blocks]), np.uint8)
        arrays[name] = joined.reshape(-1, size).take(rows, axis=0).ravel().data
    totals = np.bincount(owners[rows], minlength=len(segment_of)).tolist()
    size = sum(map(len, arrays.values()))
    merged = Block(blocks[0].header, arrays, blocks[0].row_bytes, size, list(segment_of), totals)
    return _KeptRows(merged, totals)
