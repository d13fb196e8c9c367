"""The chunk loop: runs the LM head on a bounded number of rows at a time, and applies views."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from vllm_logits.compute import plan, views
from vllm_logits.compute.budget import DEFAULT, Budget
from vllm_logits.compute.device import Workspace
from vllm_logits.compute.plan import Chunk, Piece, Segment
from vllm_logits.compute.projection import OutputBuffer
from vllm_logits.compute.results import Results
from vllm_logits.logits import NO_TARGET
from vllm_logits.request.columns import Column, HeadShape


class RowSource(Protocol):
    """Supplies the rows of one pass, in the order of its segments. `plan.py` defines those terms.

    Attributes:
        hidden_column: The type of a row of `hidden`.
        is_collective: Whether other ranks take part in `logits`, as under tensor parallelism. It is
            then called exactly once for each chunk, and an exception from it propagates.
    """

    device: torch.device
    hidden_column: Column
    is_collective: bool

    def logits(self, rows: slice, destination: OutputBuffer | None) -> torch.Tensor: ...
    def hidden(self, rows: slice) -> torch.Tensor: ...
    def target_ids(self, rows: slice) -> torch.Tensor: ...
    def positions(self, rows: slice) -> torch.Tensor: ...


def compute(
    segments: Sequence[Segment],
    source: RowSource,
    workspace: Workspace,
    fail: Callable[[int, Exception], None],
    budget: Budget = DEFAULT,
) -> Results | None:
    """Runs one of `plan.passes`. Returns None if no row could be computed.

    If a chunk fails, each of its segments is retried alone. `fail` gets the index and the exception
    of any that fails again, and that segment's part of the results is undefined.
    """
    run = _Pass(segments, source, workspace)
    failed: set[int] = set()
    for chunk in plan.chunks(segments, budget):
        logits = None  # This frees the previous chunk's logits before the next are allocated.
        if source.is_collective and run.needs_head:
            logits = source.logits(chunk.rows, None)
        if len(chunk.pieces) > 1 and failed.isdisjoint(piece.index for piece in chunk.pieces):
            with contextlib.suppress(Exception):  # The loop below finds the segment at fault.
                run.compute_chunk(chunk, logits)
                continue
        for alone in chunk.split():
            if (index := alone.pieces[0].index) in failed:
                continue
            own = slice(alone.rows.start - chunk.rows.start, alone.rows.stop - chunk.rows.start)
            try:
                run.compute_chunk(alone, None if logits is None else logits[own])
            except Exception as error:
                failed.add(index)
                fail(index, error)
    try:
        run.finish()
    except Exception as error:
        for index, segment in enumerate(segments):
            if segment.view.wanted.max_pool and index not in failed:
                fail(index, error)
    return run.results


def join_head_calls(segments: Sequence[Segment], source: RowSource, budget: Budget) -> None:
    """Makes the same collective calls of the LM head as the rank that runs `compute`."""
    if source.is_collective and plan.needs_head(segments):
        for chunk in plan.chunks(segments, budget):
            source.logits(chunk.rows, None)


class _Pass:
    """The state of one pass. It allocates on first use, and any chunk can safely be retried."""

    def __init__(
        self, segments: Sequence[Segment], source: RowSource, workspace: Workspace
    ) -> None:
        self.results: Results | None = None
        self.needs_head = plan.needs_head(segments)
        self._segments, self._source, self._workspace = segments, source, workspace
        self._has_written = False
        self._pooled: torch.Tensor | None = None  # It is `[slots, V]`, on the device.
        self._pool_slots = [0, *itertools.accumulate(each.pool_slots for each in segments)]
        # The model's configuration predicts the logits' type. The first chunk's logits override it.
        self._expected_logits = segments[0].head.logits

    def compute_chunk(self, chunk: Chunk, logits: torch.Tensor | None) -> None:
        source, rows = self._source, chunk.rows
        table = views.RowTable(chunk.pieces, self._pool_slots, source.device)
        if self.needs_head and logits is None:
            logits = source.logits(rows, functools.partial(self._place_for_dense, chunk))
        results = self._results_for(self._expected_logits if logits is None else Column.of(logits))
        targets = source.target_ids(rows)
        targets = targets.masked_fill(targets >= results.head.vocab_size, NO_TARGET)
        arrays = {"target_ids": targets}
        if logits is not None:
            if table.groups is not None and self._pooled is None:
                self._pooled = logits.new_full((self._pool_slots[-1], logits.shape[1]), -torch.inf)
            positions = functools.partial(source.positions, rows)
            arrays |= views.apply_views(
                table, logits, targets, positions, self._pooled, self._workspace
            )
        if "hidden" in table.requested:
            arrays["hidden"] = table.rows_with("hidden", source.hidden(rows))
        self._has_written = True
        for name, values in arrays.items():
            results.write(name, values, chunk.pieces)

    def finish(self) -> None:
        if self._pooled is not None and self.results is not None:
            whole = (Piece(i, each, 0, each.pool_slots) for i, each in enumerate(self._segments))
            self.results.write("pooled", self._pooled, whole)

    def _place_for_dense(self, chunk: Chunk, row: Column) -> torch.Tensor | None:
        """Returns the place in the results that the LM head can write to directly, if any."""
        if not all(piece.segment.view.wanted.dense for piece in chunk.pieces):
            return None
        results = self.results or self._results_for(row)
        [run, *others] = results.runs("dense", chunk.pieces)
        fits = not others and row == Column(run.dtype, results.head.logits.shape)
        return run.view(-1, *row.shape) if fits else None

    def _results_for(self, logits: Column) -> Results:
        if self.results is None or self.results.head.logits != logits:
            if self._has_written:
                raise TypeError(f"the head's rows changed within a step, to {logits}")
            head = HeadShape(self._source.hidden_column, logits)
            self.results = Results(self._segments, head, self._workspace.staging)
        return self.results
