"""The chunk loop: runs the LM head on a bounded number of rows at a time, and applies views."""

import contextlib
import functools
from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch

from vllm_logits.compute import plan, views
from vllm_logits.compute.budget import DEFAULT, Budget
from vllm_logits.compute.device import Workspace
from vllm_logits.compute.projection import OutputBuffer
from vllm_logits.compute.results import Results
from vllm_logits.compute.segments import Segments
from vllm_logits.logits import NO_TARGET
from vllm_logits.request.columns import Column, HeadShape


class RowSource(Protocol):
    """Supplies the rows of one pass, in the order of its segments. `plan.py` defines a pass.

    Under a lens, `hidden` and `logits` are those of each row's layer. `residuals` returns what
    `layers.residuals` does.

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
    def residuals(self, rows: slice) -> torch.Tensor: ...
    def target_ids(self, rows: slice) -> torch.Tensor: ...
    def positions(self, rows: slice) -> torch.Tensor: ...


def compute(
    segments: Segments,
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
        if source.is_collective and segments.needs_head:
            logits = source.logits(chunk, None)
        owners = segments.owners[chunk]
        if owners[0] != owners[-1] and owners[0] not in failed:  # No later one can have failed yet.
            with contextlib.suppress(Exception):  # The loop below finds the segment at fault.
                run.compute_chunk(chunk, logits)
                continue
        for index, rows in plan.pieces(segments, chunk):
            if index in failed:
                continue
            own = slice(rows.start - chunk.start, rows.stop - chunk.start)
            try:
                run.compute_chunk(rows, None if logits is None else logits[own])
            except Exception as error:
                failed.add(index)
                fail(index, error)
    try:
        run.finish()
    except Exception as error:
        for index in set(np.flatnonzero(segments.options["max_pool"]).tolist()) - failed:
            fail(index, error)
    return run.results


def join_head_calls(segments: Segments, source: RowSource, budget: Budget) -> None:
    """Makes the same collective calls of the LM head as the rank that runs `compute`."""
    if source.is_collective and segments.needs_head:
        for chunk in plan.chunks(segments, budget):
            source.logits(chunk, None)


class _Pass:
    """The state of one pass. It allocates on first use, and any chunk can safely be retried."""

    def __init__(self, segments: Segments, source: RowSource, workspace: Workspace) -> None:
        self.results: Results | None = None
        self._segments, self._source, self._workspace = segments, source, workspace
        self._has_written = False
        self._pooled: torch.Tensor | None = None  # It is `[slots, V]`, on the device.

    def compute_chunk(self, rows: slice, logits: torch.Tensor | None) -> None:
        segments, source = self._segments, self._source
        table = views.RowTable(segments, rows, source.device)
        if segments.needs_head and logits is None:
            logits = source.logits(rows, functools.partial(self._place_for_dense, rows))
        # The model's configuration predicts the logits' type. The first chunk's logits override it.
        results = self._results_for(segments.head.logits if logits is None else Column.of(logits))
        places, targets = results.places(rows), source.target_ids(rows)
        targets = targets.masked_fill(targets >= results.head.vocab_size, NO_TARGET)
        arrays = {"target_ids": targets}
        if logits is not None:
            if table.groups is not None and self._pooled is None:
                shape = (int(segments.pool_slots.sum()), logits.shape[1])
                self._pooled = logits.new_full(shape, -torch.inf)
            positions = functools.partial(source.positions, rows)
            gathered = _single_run(places.get("gathered"), logits.dtype) if logits.is_cpu else None
            arrays |= views.apply_views(
                table, logits, targets, positions, self._pooled, self._workspace, gathered
            )
        if "hidden" in table.requested:
            arrays["hidden"] = table.rows_with("hidden", source.hidden(rows))
        if "layers" in table.requested:
            arrays["residuals"] = source.residuals(rows).flatten()
        self._has_written = True
        for name, values in arrays.items():
            results.write(values, places.get(name, []))

    def finish(self) -> None:
        if self._pooled is not None and self.results is not None:
            places = self.results.places(slice(0, len(self._segments.owners)))
            self.results.write(self._pooled, places["pooled"])

    def _place_for_dense(self, rows: slice, row: Column) -> torch.Tensor | None:
        """Returns the place in the results that the LM head can write to directly, if any."""
        if not self._segments.options["dense"][self._segments.owners[rows]].all():
            return None
        results = self.results or self._results_for(row)
        run = _single_run(results.places(rows)["dense"], row.dtype)
        if run is None or row.shape != results.head.logits.shape:
            return None
        return run.view(-1, *row.shape)

    def _results_for(self, logits: Column) -> Results:
        if self.results is None or self.results.head.logits != logits:
            if self._has_written:
                raise TypeError(f"the head's rows changed within a step, to {logits}")
            head = HeadShape(self._source.hidden_column, logits)
            self.results = Results(self._segments, head, self._workspace)
        return self.results


def _single_run(runs: list[torch.Tensor] | None, dtype: torch.dtype) -> torch.Tensor | None:
    """Returns an array's place if values of this dtype can go there as they are."""
    return runs[0] if runs and len(runs) == 1 and runs[0].dtype == dtype else None
