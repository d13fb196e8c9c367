"""Turns one step's wanted rows into packets, a bounded chunk at a time.

Nothing here waits for the device. All of it is queued on the main stream before vLLM records the
event that `get_output` waits on, and before a drafter or a CUDA graph reuses the hidden states.
"""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from vllm_logits.plugin.packet import Delivery
from vllm_logits.plugin.worker.product import Redirected, Scratch
from vllm_logits.plugin.worker.selection import Group
from vllm_logits.plugin.worker.work import Work
from vllm_logits.views import Column, chunk_rows

logger = logging.getLogger("vllm.logits")

Completion = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Rank:
    """This worker's part in the work.

    Attributes:
        head: The model's `compute_logits`. All tensor-parallel ranks must call it together.
        reports: Whether this rank's output reaches a scheduler.
        alone: Whether no other rank takes part in `head`.
        mirrored: Whether each rank runs a scheduler of its own, and all must stay the same.
        head_id: The name that goes with hidden states, if a request wants those.
    """

    head: Callable[[torch.Tensor], torch.Tensor]
    vocab_size: int
    reports: bool
    alone: bool
    mirrored: bool
    head_id: str | None


class Step:
    def __init__(self, rank: Rank, batch: Any, groups: list[Group], scratch: Scratch) -> None:
        self.delivery = Delivery()
        self._rank, self._scratch = rank, scratch
        self._work = [Work(group, batch, rank.vocab_size, rank.head_id) for group in groups]
        self._saw_raw_logits = False
        self._processed_rows_seen = 0

    def keep_raw(self, logits: torch.Tensor) -> None:
        """Copies the wanted rows, since masks and the sampler are about to write over them."""
        self._saw_raw_logits = True
        wanted = self._reported("output")
        bounds = [0, *itertools.accumulate(len(work.rows) for work in wanted)]
        for work, (first, stop) in zip(wanted, itertools.pairwise(bounds), strict=True):
            with self._contained(work):
                out = None
                if logits.is_cpu:
                    out = self._scratch("raw", bounds[-1], Column.of(logits))[first:stop]
                work.kept = torch.index_select(logits, 0, work.rows, out=out)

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
        # A CPU repacks the head's weight for each product, so it gains from more rows.
        size = chunk_rows(self._rank.vocab_size) * (2 if hidden_states.is_cpu else 1)
        for work in self._work:
            work.set_targets(sampled, counts)
            for first in range(0, len(work.rows), size):
                self._do_chunk(work, hidden_states, slice(first, first + size))
            work.kept = None
            if not work.failed:
                self.delivery.packets += work.packets.values()

    def _do_chunk(self, work: Work, hidden_states: torch.Tensor, chunk: slice) -> None:
        source, view = work.group.source, work.group.view
        # With batch-sharded sampling, no rank has held all the raw logits of generated tokens.
        runs_head = view.needs_head and (source == "prompt" or not self._saw_raw_logits)
        logits = None
        if runs_head and not self._rank.alone:  # the others wait for it, so it cannot be given up
            logits = self._rank.head(hidden_states[work.token_rows[chunk]])
        if work.failed or not self._rank.reports:
            return
        with self._contained(work):
            if runs_head and self._rank.alone:
                logits = self._head_alone(work, hidden_states[work.token_rows[chunk]], chunk.start)
            elif view.needs_head and not runs_head:
                assert work.kept is not None, "vLLM's sampler did not show its logits"
                logits = work.kept[chunk]
            # Not the tensor that the head was given, which it may have written over.
            hidden = hidden_states[work.token_rows[chunk]] if view.hidden else None
            work.write(chunk, logits, hidden)

    def _head_alone(self, work: Work, hidden: torch.Tensor, first: int) -> torch.Tensor:
        def place(count: int, row: Column) -> torch.Tensor:
            final = work.dense_rows(first, Column.of(hidden), count, row)
            return self._scratch("chunk", count, row) if final is None else final

        if not hidden.is_cpu:
            return self._rank.head(hidden)
        with Redirected(self._rank.vocab_size, place):
            return self._rank.head(hidden)

    def _reported(self, source: str) -> list[Work]:
        wanted = (
            work
            for work in self._work
            if work.group.source == source and work.group.view.needs_head and not work.failed
        )
        return list(wanted) if self._rank.reports else []

    @contextlib.contextmanager
    def _contained(self, work: Work) -> Iterator[None]:
        """An exception that left the worker would kill the engine, and every request in it."""
        try:
            yield
        except Exception as error:
            if self._rank.mirrored:  # ending a request on this rank alone would hang the others
                raise
            part = "prompt" if work.group.of_prompts else work.group.source
            logger.exception("Computing %s logits failed.", part)
            work.failed = True
            cause = f"computing its {part} rows raised {type(error).__name__}: {error}"
            self.delivery.failures |= {span.request_id: cause for span in work.group.spans}
