"""Holds the generated rows of recent steps, and then files those of all requests together.

Copying each request's row in each step would cost about as much as all of vLLM's own work on that
token. So a step's packet is only put aside. The packets are filed once an output needs its rows, or
once they take `_MOST_BYTES`, and each request then gets the rows of all those steps in one copy.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from vllm_logits.plugin.ipc.packet import Block, Packet

_MOST_BYTES = 2 << 20
_ZEROS = itertools.repeat(0)

# This maps a request's id to the number of tokens that the scheduler kept of it in one step.
Kept = dict[str, int]
# This stores some rows of a block with a request: it takes its id, the first row and the count.
Store = Callable[[Block, str, int, int], None]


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
        if self._bytes > _MOST_BYTES or packet.header.head_id is not None:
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
        alike: dict[Hashable, list[tuple[Block, Iterator[int]]]] = defaultdict(list)
        for packet, kept in packets:
            header = packet.header
            for block in packet.blocks():
                counts: Iterator[int] = map(
                    min, block.counts, map(kept.get, block.request_ids, _ZEROS)
                )
                kind = header.part, header.head, header.head_id, *block.row_bytes.items()
                alike[kind].append((block, counts))
        for steps in alike.values():
            block, counts = steps[0] if len(steps) == 1 else _merged(steps)
            for request_id, row, count in zip(
                block.request_ids, block.first_rows(), counts, strict=True
            ):
                if count:
                    self._store(block, request_id, row, count)


def _merged(steps: list[tuple[Block, Iterator[int]]]) -> tuple[Block, Iterator[int]]:
    """Joins blocks, each with its segments' numbers of kept rows, into one of only those rows.

    It has one segment for each request, whose rows are in the order of the steps.
    """
    blocks, kept = zip(*steps, strict=True)
    ids = list(itertools.chain.from_iterable(block.request_ids for block in blocks))
    numbers = dict(zip(dict.fromkeys(ids), itertools.count()))
    counts = np.fromiter(itertools.chain.from_iterable(block.counts for block in blocks), int)
    owners = np.fromiter(map(numbers.get, ids), int).repeat(counts)
    kept_ends = counts.cumsum() - counts + np.fromiter(itertools.chain(*kept), int)
    rows = np.flatnonzero(np.arange(len(owners)) < kept_ends.repeat(counts))
    rows = rows[owners[rows].argsort(kind="stable")]

    arrays = {}
    for name, size in blocks[0].row_bytes.items():
        joined = np.frombuffer(b"".join([block.arrays[name] for block in blocks]), np.uint8)
        arrays[name] = joined.reshape(-1, size).take(rows, axis=0).ravel().data
    totals = np.bincount(owners[rows], minlength=len(numbers)).tolist()
    size = sum(map(len, arrays.values()))
    merged = Block(blocks[0].header, arrays, blocks[0].row_bytes, size, list(numbers), totals)
    return merged, iter(totals)
