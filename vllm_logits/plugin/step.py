"""Turns one step's wanted rows into packets, a bounded chunk at a time.

Nothing here waits for the device. All of it is queued on the main stream before vLLM records the
event that `get_output` waits on, and before a drafter or a CUDA graph reuses the hidden states.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from vllm_logits.logits import NO_TARGET
from vllm_logits.plugin.packet import Delivery, Packet
from vllm_logits.plugin.selection import Group
from vllm_logits.views import apply_view, upload

logger = logging.getLogger("vllm.logits")

# Enough rows to keep the head's product compute-bound, in bounded memory.
_CHUNK_ROWS, _CHUNK_LOGITS = 256, 48 << 20

Completion = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def chunk_rows(vocab_size: int) -> int:
    return max(1, min(_CHUNK_ROWS, _CHUNK_LOGITS // vocab_size))


@dataclass(frozen=True)
class Rank:
    """This worker's part in the work.

    Attributes:
        head: The model's `compute_logits`. All tensor-parallel ranks must call it together.
        reports: Whether this rank's output reaches a scheduler.
        alone: Whether no other rank takes part in `head`.
        mirrored: Whether each rank runs a scheduler of its own, and all must stay the same.
    """

    head: Callable[[torch.Tensor], torch.Tensor]
    vocab_size: int
    reports: bool
    alone: bool
    mirrored: bool


class Step:
    def __init__(self, rank: Rank, batch: Any, groups: list[Group]) -> None:
        self.delivery = Delivery()
        self._rank, self._batch = rank, batch
        self._work = [_Work(group, batch) for group in groups]
        self._saw_raw_logits = False
        self._processed_rows_seen = 0

    def keep_raw(self, logits: torch.Tensor) -> None:
        """Copies the wanted rows, since masks and the sampler are about to write over them."""
        self._saw_raw_logits = True
        for work in self._reported("output"):
            with self._contained(work):
                work.kept = logits.index_select(0, work.rows)

    def keep_processed(self, logits: torch.Tensor, complete: Completion | None = None) -> None:
        """Takes the sampler's rows in one piece or several, in order.

        `complete(kept, rows)` applies to our copy whatever the sampler left out of its own.
        """
        first = self._processed_rows_seen
        self._processed_rows_seen += len(logits)
        for work in self._reported("processed"):
            with self._contained(work):
                rows = (work.rows - first).clamp(0, len(logits) - 1)
                # vLLM skips its own copy to float32 when no request of the batch needs one.
                kept = logits.index_select(0, rows).float()
                if complete is not None:
                    kept = complete(kept, rows)
                if work.kept is not None:
                    kept = torch.where(work.rows[:, None] >= first, kept, work.kept)
                work.kept = kept

    def finish(self, hidden_states: torch.Tensor, sampled: torch.Tensor, counts: Any) -> None:
        """`sampled[i, :counts[i]]` are the tokens that request i was just given."""
        size = chunk_rows(self._rank.vocab_size)
        for work in self._work:
            rows = None  # of the hidden states, where the head has yet to run
            if work.group.source == "prompt":
                targets = torch.from_numpy(np.concatenate(work.group.prompt_targets))
                targets, rows = upload(targets, hidden_states.device), work.rows
            else:
                targets = work.sampled_targets(sampled, counts)
                # With batch-sharded sampling, no rank has held all the raw logits.
                if work.group.source == "output" and not self._saw_raw_logits:
                    rows = self._batch.logits_indices[work.rows]
            for first in range(0, len(targets), size):
                chunk = slice(first, first + size)
                if rows is not None:
                    self._reduce(work, self._head(work, hidden_states, rows[chunk]), targets, chunk)
                elif work.kept is not None:
                    self._reduce(work, work.kept[chunk], targets, chunk)
            work.kept = None
            if work.packet is not None and not work.failed:
                self.delivery.packets.append(work.packet)

    def _reported(self, source: str) -> list["_Work"]:
        wanted = (work for work in self._work if work.group.source == source and not work.failed)
        return list(wanted) if self._rank.reports else []

    def _head(self, work: "_Work", hidden: torch.Tensor, rows: torch.Tensor) -> torch.Tensor | None:
        if not self._rank.alone:  # the others wait for this call, so it cannot be given up
            return self._rank.head(hidden[rows])
        if not work.failed:
            with self._contained(work):
                return self._rank.head(hidden[rows])
        return None

    def _reduce(
        self, work: "_Work", logits: torch.Tensor | None, targets: torch.Tensor, chunk: slice
    ) -> None:
        if logits is None or work.failed or not self._rank.reports:
            return
        with self._contained(work):
            ids = targets[chunk].masked_fill(targets[chunk] >= logits.shape[1], NO_TARGET)
            rows = apply_view(work.group.view, logits, ids)
            if work.packet is None:
                work.packet = Packet.allocate(rows, len(targets), work.group.spans)
            work.packet.write(chunk.start, rows)

    @contextlib.contextmanager
    def _contained(self, work: "_Work") -> Iterator[None]:
        """An exception that left the worker would kill the engine, and every request in it."""
        try:
            yield
        except Exception as error:
            if self._rank.mirrored:  # ending a request on this rank alone would hang the others
                raise
            logger.exception("Computing %s logits failed.", work.group.source)
            work.failed = True
            cause = f"computing its {work.group.source} rows raised {type(error).__name__}: {error}"
            self.delivery.failures |= {span.request_id: cause for span in work.group.spans}


class _Work:
    """One group's progress. `rows` index the hidden states (prompt) or the sampler's logits."""

    def __init__(self, group: Group, batch: Any) -> None:
        self.group = group
        self.kept: torch.Tensor | None = None
        self.packet: Packet | None = None
        self.failed = False
        # Adaptive verification moves the bounds on the device, and leaves the host's copy stale.
        bounds = batch.query_start_loc if group.source == "prompt" else batch.cu_num_logits
        places = torch.from_numpy(np.array([group.owners, group.offsets], np.int64))
        self._owners, self._offsets = upload(places, bounds.device)
        self.rows = (bounds[self._owners] + self._offsets).minimum(bounds[self._owners + 1] - 1)

    def sampled_targets(self, sampled: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        tokens = sampled[self._owners, self._offsets.clamp(max=sampled.shape[1] - 1)]
        return tokens.masked_fill((self._offsets >= counts[self._owners]) | (tokens < 0), NO_TARGET)
