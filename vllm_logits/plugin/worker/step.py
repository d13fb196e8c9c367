"""Computes the rows of one engine step, and decides where each kind of row gets its logits.

A step waits for the device only to compile kernels, to checksum a changed head, or when its results
fill the pinned buffer of `compute/staging.py`. Its work is queued on the main stream before a
draft model or a CUDA graph overwrites the hidden states.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from vllm_logits.compute import chunks, plan
from vllm_logits.compute.projection import Projection
from vllm_logits.compute.segments import NO_LENS
from vllm_logits.plugin.errors import failure, logger
from vllm_logits.plugin.ipc.carrier import StepPackets
from vllm_logits.plugin.ipc.packet import Packet, PacketHeader, WeightIds
from vllm_logits.plugin.worker.batch_rows import BatchRows
from vllm_logits.plugin.worker.layer_taps import StepLayers
from vllm_logits.plugin.worker.selection import SelectedRows
from vllm_logits.plugin.worker.worker_state import WorkerState
from vllm_logits.protocol.errors import Code

_NO_PROCESSED_ROWS = failure(
    "this model's sampler does not show the logits that it draws from, as when it is fused with "
    "the head. Ask for output instead of processed",
    Code.NO_PROCESSED_ROWS,
)
_NO_LAYERS = failure(
    "the model did not give each layer for every token of this step, as under sequence "
    "parallelism. Start the engine without that"
)


class Step:
    """One step on one rank. Tensor-parallel ranks must all make the same calls of the LM head.

    Processed rows are computed straight from the sampler's tensor, as soon as it has drawn. Raw
    rows are copied before the sampler writes over them, and computed once their targets are known.

    Args:
        selected: The result of `selection.select`.
        hidden_states: `[tokens, H]`, the LM head's input for every token of the step.
        head: The model's `compute_logits`.
        weights: The fingerprints that are sent along with any hidden states or residuals.
        layers: The states of the tapped layers, if the engine has the setting `layers`.
    """

    def __init__(
        self,
        state: WorkerState,
        selected: list[SelectedRows],
        batch: Any,
        hidden_states: torch.Tensor,
        head: Callable[[torch.Tensor], torch.Tensor],
        weights: WeightIds | None,
        layers: StepLayers | None,
    ) -> None:
        self._state, self._batch, self._hidden_states = state, batch, hidden_states
        self._head, self._weights, self._packets = head, weights, StepPackets()
        self._layers = layers
        if layers is not None and not layers.states:
            selected = list(map(self._fail_layers, selected))
        by_source: dict[str, list[SelectedRows]] = {"prompt": [], "output": [], "processed": []}
        for segments in selected:
            by_source[segments.source].append(segments)
        prompt, output = (self._passes(by_source[x]) for x in ("prompt", "output"))
        # We run the LM head ourselves for prompt rows, and for any row under a lens.
        self._projected = prompt + [rows for rows in output if rows.segments.has_lens]
        self._output = [rows for rows in output if not rows.segments.has_lens]
        self._raw = [rows for rows in self._output if rows.segments.needs_head]
        self._saw_raw = self._needs_raw_again = False
        self._processed = by_source["processed"]
        self.wants_processed = bool(self._processed)
        self._requests_seen = self._rows_seen = 0

    def on_raw_logits(self, logits: torch.Tensor) -> None:
        """Copies our rows out of vLLM's `[rows, V]` logits, unless they exceed the budget."""
        self._saw_raw = True
        size = sum(rows.num_tokens * rows.segments.head.logits.row_bytes for rows in self._raw)
        # A head that is fused with its sampler gives logits of width 0.
        self._needs_raw_again = size > (self._state.budget.copies if logits.shape[1] else 0)
        if self._state.is_output_rank and not self._needs_raw_again:
            for number, rows in enumerate(self._raw):
                rows.copy_from(logits, f"raw {number}")

    def on_processed_logits(
        self, logits: torch.Tensor, token_ids: torch.Tensor, counts: torch.Tensor
    ) -> None:
        """Computes processed rows. It is called for each group of the batch's requests, in order.

        Args:
            logits: `[rows, V]`, with a row for each token that may be sampled. It is only read.
            token_ids: `[requests, max_sampled]`, the sampled tokens.
            counts: `[requests]`, the number of each request's tokens that are valid.
        """
        first_request, first_row = self._requests_seen, self._rows_seen
        self._requests_seen, self._rows_seen = first_request + len(counts), first_row + len(logits)
        ready = self._processed_between(first_request, self._requests_seen)
        for rows in self._passes(ready):
            rows.read_from(logits, first_row)
            rows.sampled = token_ids, counts, first_request
            self._compute(rows)

    def finish(self, token_ids: torch.Tensor, counts: torch.Tensor) -> StepPackets:
        """Computes prompt and output rows, given the tokens sampled for the whole batch."""
        for unseen in self._processed_between(self._requests_seen, len(counts)):
            self._packets.failures |= dict.fromkeys(unseen.request_ids, _NO_PROCESSED_ROWS)
        if self._needs_raw_again:
            self._run_head_again()
        # With batch-sharded sampling, no rank ever holds all the raw logits.
        for rows in [*self._projected, *(() if self._saw_raw else self._raw)]:
            vocab_size = rows.segments.head.vocab_size
            rows.project = Projection(self._head, vocab_size, self._state.workspace)
            rows.is_collective = self._state.is_tensor_parallel
        # Output rows come first, since the next call of the head may overwrite their logits.
        for rows in [*self._output, *self._projected]:
            rows.sampled = token_ids, counts, 0
            self._compute(rows)
        if (staging := self._state.workspace.staging) is not None:
            self._packets.wait_for_copies = functools.partial(staging.wait_until, staging.sent)
        return self._packets

    def _run_head_again(self) -> None:
        """Recomputes the raw logits that were not copied, in the memory that vLLM's have freed.

        It runs on all sampled rows, as vLLM did, since a LoRA on the LM head relies on their order.
        """
        logits: torch.Tensor | Exception
        try:
            logits = self._head(self._hidden_states[self._batch.logits_indices])
        except Exception as error:
            if self._state.is_tensor_parallel:  # The other ranks would be left waiting.
                raise
            logits = error.with_traceback(None)
        for rows in self._raw:
            rows.read_from(logits)

    def _fail_layers(self, segments: SelectedRows) -> SelectedRows:
        """Fails the requests that need layers in a step that has none. Returns the others."""
        needs = (segments.options["layers"] > 0) | (segments.options["lens"] != NO_LENS)
        self._packets.failures |= dict.fromkeys(segments.request_ids[needs], _NO_LAYERS)
        return segments.take(np.flatnonzero(~needs))

    def _processed_between(self, first: int, stop: int) -> list[SelectedRows]:
        """Returns the processed rows of the requests with these indices in the batch."""
        found = []
        for segments in self._processed:
            if len(indices := np.arange(*segments.batch_indices.searchsorted([first, stop]))):
                found.append(segments.take(indices))
        return found

    def _passes(self, selected: list[SelectedRows]) -> list[BatchRows]:
        return [
            BatchRows(each, self._batch, self._hidden_states, self._layers, self._state.workspace)
            for segments in selected
            for each in plan.passes(segments, self._state.budget)
        ]

    def _compute(self, rows: BatchRows) -> None:
        state, segments = self._state, rows.segments
        fail = functools.partial(self._fail, segments)
        if not state.is_output_rank:
            chunks.join_head_calls(segments, rows, state.budget)
        elif results := chunks.compute(segments, rows, state.workspace, fail, state.budget):
            header = PacketHeader(
                segments.part,
                results.head,
                self._weights,
                segments.request_ids.tolist(),
                None if segments.is_generated else segments.firsts.tolist(),
                segments.counts.tolist(),
                results.layout(),
            )
            self._packets.packets.append(Packet(header, results.buffer))
        rows.release()

    def _fail(self, segments: SelectedRows, index: int, error: Exception) -> None:
        """Fails one request. An exception that left the worker would kill the whole engine."""
        if self._state.is_mirrored:  # Ending a request on this rank alone would hang the others.
            raise error
        failures = self._packets.failures
        part = segments.source if segments.is_generated else "prompt"
        if not failures:
            logger.error("Computing %s logits failed.", part, exc_info=error)
        cause = f"computing its {part} rows raised {type(error).__name__}: {error}"
        failures[segments.request_ids[index]] = failure(cause)
