"""Reads selected rows out of a step's tensors, for the chunk loop in `compute/chunks.py`."""

import functools
from typing import Any

import torch

from vllm_logits.compute import layers
from vllm_logits.compute.device import Workspace, upload
from vllm_logits.compute.projection import OutputBuffer, Projection
from vllm_logits.compute.segments import Integers
from vllm_logits.logits import NO_TARGET
from vllm_logits.plugin.worker.layer_taps import StepLayers
from vllm_logits.plugin.worker.selection import SelectedRows
from vllm_logits.request.columns import Column


class BatchRows:
    """The `RowSource` of one pass. It allocates only when read, as its reader handles failures.

    The rows of `next_ids` are all of one token. So logits are computed or copied for each distinct
    *token*, and repeated for its rows only when a chunk reads them.

    Attributes:
        num_tokens: The number of those tokens.
        project: Runs the LM head. If it is None, logits come from `copy_from` or `read_from`.
        sampled: The sampled token ids `[requests, max_sampled]`, the number of valid ones
            `[requests]`, and the batch index of the first of those requests.
    """

    def __init__(
        self,
        segments: SelectedRows,
        batch: Any,
        hidden_states: torch.Tensor,
        tapped: StepLayers | None,
        workspace: Workspace,
    ) -> None:
        self.segments, self.source = segments, segments.source
        self.device, self.hidden_column = hidden_states.device, Column.of(hidden_states)
        self.is_collective = False
        self.project: Projection | None = None
        self.sampled: tuple[torch.Tensor, torch.Tensor, int]
        self._logits: torch.Tensor | Exception | None = None  # An error is raised when read.
        self._first_row: int | None = None  # It stays None if `_logits` is our own copy.
        self._batch, self._hidden_states, self._workspace = batch, hidden_states, workspace
        self._tapped = tapped
        self._offsets = offsets = segments.offsets()
        self._is_new_token = segments.within == 0
        self._is_new_token[1:] |= offsets[1:] != offsets[:-1]
        self._token_of_row = self._is_new_token.cumsum() - 1
        self._owner_of_token = segments.owners[self._is_new_token]
        self.num_tokens = int(self._token_of_row[-1]) + 1
        self._has_repeats = self.num_tokens < len(offsets)

    def copy_from(self, logits: torch.Tensor, use: str) -> None:
        """Copies our rows out of the sampler's logits. It runs inside vLLM, so it never raises."""
        try:
            self._logits = self._copy_rows(logits, self._indices, use)
        except Exception as error:
            self._logits = error.with_traceback(None)

    def read_from(self, logits: torch.Tensor | Exception, first_row: int = 0) -> None:
        """Uses `logits` without a copy. They are the sampler's rows from `first_row` on."""
        self._logits, self._first_row = logits, first_row

    def release(self) -> None:
        self._logits = None

    def logits(self, rows: slice, destination: OutputBuffer | None) -> torch.Tensor:
        first, last = self._token_of_row[[rows.start, rows.stop - 1]].tolist()
        if last - first == rows.stop - 1 - rows.start:
            return self._logits_of(slice(first, last + 1), destination)
        distinct = self._logits_of(slice(first, last + 1), None)
        return self._copy_rows(distinct, self._table["token_of_row"][rows] - first, "repeated")

    def hidden(self, rows: slice) -> torch.Tensor:
        return self._head_input(self._batch_tokens_of(rows), self.segments.owners[rows])

    def residuals(self, rows: slice) -> torch.Tensor:
        assert self._tapped is not None
        tokens = self._batch_tokens_of(rows)
        return layers.residuals(self._tapped.states, self.segments, rows, tokens)

    def target_ids(self, rows: slice) -> torch.Tensor:
        if not self.segments.is_generated:
            return self._prompt_targets[rows]
        owners, offsets = self._table["owners"][rows], self._table["offsets"][rows]
        token_ids, counts, first_request = self.sampled
        owners = owners - first_request if first_request else owners
        targets = token_ids[owners, offsets.clamp(max=token_ids.shape[1] - 1)].long()
        return targets.where((offsets < counts[owners]) & (targets >= 0), NO_TARGET)

    def positions(self, rows: slice) -> torch.Tensor:
        """Returns `[rows]` positions. Those of generated rows count from the first new token."""
        positions = self._batch.positions[self._batch_tokens_of(rows)]
        return positions - self._table["origins"][rows] if self.segments.is_generated else positions

    def _logits_of(self, tokens: slice, destination: OutputBuffer | None) -> torch.Tensor:
        if self.project is not None:
            owners = self._owner_of_token[tokens]
            return self.project(self._head_input(self._batch_tokens[tokens], owners), destination)
        assert self._logits is not None
        if isinstance(self._logits, Exception):
            raise self._logits.with_traceback(None)
        if self._first_row is None:
            return self._logits[tokens]
        chosen = self._copy_rows(self._logits, self._indices[tokens] - self._first_row, "chosen")
        # vLLM skips its own copy to float32 when no request of the batch needs one.
        return chosen.float() if self.source == "processed" else chosen

    def _head_input(self, batch_tokens: torch.Tensor, owners: Integers) -> torch.Tensor:
        """Returns the LM head's input for these tokens of the step, which belong to `owners`."""
        if not self.segments.has_lens:
            return self._hidden_states[batch_tokens]
        assert self._tapped is not None
        lenses, norm = self.segments.options["lens"][owners], self._tapped.norm
        states = layers.at_layers(self._tapped.states, lenses, batch_tokens)
        return (states if norm is None else norm.read()(states)).to(self._hidden_states.dtype)

    def _copy_rows(self, logits: torch.Tensor, indices: torch.Tensor, use: str) -> torch.Tensor:
        shape = (len(indices), logits.shape[1])
        out = self._workspace.empty(use, shape, logits.dtype, logits.device)
        return torch.index_select(logits, 0, indices, out=out)

    def _batch_tokens_of(self, rows: slice) -> torch.Tensor:
        return self._batch_tokens[self._table["token_of_row"][rows] if self._has_repeats else rows]

    @functools.cached_property
    def _batch_tokens(self) -> torch.Tensor:
        """Returns `[num_tokens]` indices into the step's tokens."""
        indices = self._indices
        return indices if self.source == "prompt" else self._batch.logits_indices[indices]

    @functools.cached_property
    def _indices(self) -> torch.Tensor:
        """Returns `[num_tokens]` indices into the step's tokens, or into the sampler's logits."""
        # Adaptive draft verification changes the bounds on the device, but not their numpy copy.
        batch, owners = self._batch, self._table["owners"]
        bounds = batch.query_start_loc if self.source == "prompt" else batch.cu_num_logits
        return (bounds[owners] + self._table["offsets"]).minimum(bounds[owners + 1] - 1)

    @functools.cached_property
    def _table(self) -> dict[str, torch.Tensor]:
        """Uploads each token's offset, and its owner, which is its request's index in the batch."""
        segments, is_new, owners = self.segments, self._is_new_token, self._owner_of_token
        columns = {"owners": segments.batch_indices[owners], "offsets": self._offsets[is_new]}
        if segments.is_generated:  # Each generated row is a token of its own.
            columns["origins"] = segments.prompt_lens[owners] - 1
        if self._has_repeats:
            columns["token_of_row"] = self._token_of_row
        return upload(columns, self.device)

    @functools.cached_property
    def _prompt_targets(self) -> torch.Tensor:
        """Uploads targets apart from `_table`, whose failure is fatal under tensor parallelism."""
        return upload({"targets": self.segments.prompt_targets()}, self.device)["targets"]
