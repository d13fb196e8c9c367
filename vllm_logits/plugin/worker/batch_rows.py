"""Reads selected rows out of a step's tensors, for the chunk loop in `compute/chunks.py`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from vllm_logits.compute.device import Workspace, upload
from vllm_logits.compute.projection import OutputBuffer, Projection
from vllm_logits.logits import NO_TARGET
from vllm_logits.plugin.worker.selection import SelectedRows
from vllm_logits.request.columns import Column


class BatchRows:
    """The `RowSource` of one pass. It allocates only when read, as its reader handles failures.

    Attributes:
        source: "prompt", "output" or "processed", as `selection.select` groups rows.
        project: Runs the LM head. If it is None, logits come from `copy_from` or `read_from`.
        sampled: The sampled token ids `[requests, max_sampled]`, the number of valid ones
            `[requests]`, and the batch index of the first of those requests.
    """

    def __init__(
        self, source: str, segments: Sequence[SelectedRows], batch: Any, hidden_states: torch.Tensor
    ) -> None:
        self.source, self.segments = source, segments
        self.device, self.hidden_column = hidden_states.device, Column.of(hidden_states)
        self.is_collective = False
        self.project: Projection | None = None
        self.sampled: tuple[torch.Tensor, torch.Tensor, int]
        self._logits: torch.Tensor | Exception | None = None  # An error is raised when read.
        self._first_row: int | None = None  # It stays None if `_logits` is our own copy.
        self._batch, self._hidden_states = batch, hidden_states

    @functools.cached_property
    def indices(self) -> torch.Tensor:
        """Returns `[rows]` indices into the step's tokens (prompt rows) or the sampler's logits."""
        # Adaptive draft verification changes the bounds on the device, but not their numpy copy.
        batch, owners = self._batch, self._table["owners"]
        bounds = batch.query_start_loc if self.source == "prompt" else batch.cu_num_logits
        return (bounds[owners] + self._table["offsets"]).minimum(bounds[owners + 1] - 1)

    def copy_from(self, logits: torch.Tensor, workspace: Workspace, use: str) -> None:
        """Copies our rows out of the sampler's logits. It runs inside vLLM, so it never raises."""
        try:
            shape = (len(self.indices), logits.shape[1])
            out = workspace.empty(use, shape, logits.dtype, logits.device)
            self._logits = torch.index_select(logits, 0, self.indices, out=out)
        except Exception as error:
            self._logits = error.with_traceback(None)

    def read_from(self, logits: torch.Tensor | Exception, first_row: int = 0) -> None:
        """Uses `logits` without a copy. They are the sampler's rows from `first_row` on."""
        self._logits, self._first_row = logits, first_row

    def release(self) -> None:
        self._logits = None

    def logits(self, rows: slice, destination: OutputBuffer | None) -> torch.Tensor:
        if self.project is not None:
            return self.project(self.hidden(rows), destination)
        assert self._logits is not None
        if isinstance(self._logits, Exception):
            raise self._logits.with_traceback(None)
        if self._first_row is None:
            return self._logits[rows]
        chosen = self._logits.index_select(0, self.indices[rows] - self._first_row)
        # vLLM skips its own copy to float32 when no request of the batch needs one.
        return chosen.float() if self.source == "processed" else chosen

    def hidden(self, rows: slice) -> torch.Tensor:
        return self._hidden_states[self._token_indices[rows]]

    def target_ids(self, rows: slice) -> torch.Tensor:
        if self.source == "prompt":
            return self._prompt_targets[rows]
        owners, offsets, generated = (
            self._table[x][rows] for x in ("owners", "offsets", "generated")
        )
        token_ids, counts, first_request = self.sampled
        owners = owners - first_request if first_request else owners
        targets = token_ids[owners, offsets.clamp(max=token_ids.shape[1] - 1)].long()
        # A prompt's last row has no target, even though a token is sampled from it.
        return targets.where(generated & (offsets < counts[owners]) & (targets >= 0), NO_TARGET)

    def positions(self, rows: slice) -> torch.Tensor:
        """Returns `[rows]` positions. Those of generated rows count from the first new token."""
        return self._batch.positions[self._token_indices[rows]] - self._table["origins"][rows]

    @functools.cached_property
    def _token_indices(self) -> torch.Tensor:
        return self.indices if self.source == "prompt" else self._batch.logits_indices[self.indices]

    @functools.cached_property
    def _table(self) -> dict[str, torch.Tensor]:
        """Uploads `[rows]` columns. `owners` has the batch index of each row's request."""
        segments = self.segments
        fields = [(s.count, s.batch_index, s.is_generated, s.request.prompt_len) for s in segments]
        counts, *by_segment = np.array(fields).T
        owners, is_generated, prompt_lens = np.repeat(by_segment, counts, axis=1)
        columns = {"owners": owners, "offsets": np.concatenate([s.offsets for s in segments])}
        columns |= {"generated": is_generated > 0, "origins": is_generated * (prompt_lens - 1)}
        return upload(columns, self.device)

    @functools.cached_property
    def _prompt_targets(self) -> torch.Tensor:
        """Uploads targets apart from `_table`, whose failure is fatal under tensor parallelism."""
        targets = np.concatenate([segment.prompt_targets() for segment in self.segments])
        return upload({"targets": targets}, self.device)["targets"]
