"""One group's rows in one step: where they are on the device, and the packets that they fill."""

import functools
from typing import Any

import numpy as np
import torch

from vllm_logits.logits import NO_TARGET
from vllm_logits.plugin.packet import Packet, Span
from vllm_logits.plugin.worker.selection import Group
from vllm_logits.views import Column, apply_view, upload, value_dtype, view_columns


class Work:
    """A group, as the device sees it.

    Attributes:
        rows: Where the group's rows are among the step's tokens (prompt) or the sampler's logits.
        kept: A copy of those rows of the sampler's logits.
    """

    def __init__(self, group: Group, batch: Any, vocab_size: int, head_id: str | None) -> None:
        self.group = group
        self.kept: torch.Tensor | None = None
        self.packets: dict[str, Packet] = {}
        self.failed = False
        self._batch, self._vocab_size = batch, vocab_size
        self._head_id = head_id if group.view.hidden else None
        self._among_tokens = group.source == "prompt"
        self._running_peak: torch.Tensor | None = None
        # Adaptive verification moves the bounds on the device, and leaves the host's copy stale.
        bounds = batch.query_start_loc if self._among_tokens else batch.cu_num_logits
        self._device = bounds.device
        self._owners, self._offsets = self._upload([group.owners, group.offsets])
        self.rows = (bounds[self._owners] + self._offsets).minimum(bounds[self._owners + 1] - 1)

    @functools.cached_property
    def token_rows(self) -> torch.Tensor:
        """Where the rows are among the step's tokens, and so among its hidden states."""
        return self.rows if self._among_tokens else self._batch.logits_indices[self.rows]

    def set_targets(self, sampled: torch.Tensor, counts: torch.Tensor) -> None:
        if self.group.of_prompts:
            self._targets = self._upload(np.concatenate(self.group.prompt_targets))
            return
        tokens = sampled[self._owners, self._offsets.clamp(max=sampled.shape[1] - 1)]
        unused = (self._offsets >= counts[self._owners]) | (tokens < 0)
        self._targets = tokens.long().masked_fill(unused, NO_TARGET)

    def dense_rows(
        self, first: int, hidden: Column, count: int, row: Column
    ) -> torch.Tensor | None:
        """Where these rows of logits will go, if the packet is to hold them just as they are."""
        view = self.group.view
        if not view.dense or row != Column(value_dtype(view, row.dtype), (self._vocab_size,)):
            return None
        if "rows" not in self.packets:
            self._allocate(
                "rows", view_columns(view, row, hidden), len(self.rows), self.group.spans
            )
        dense = self.packets["rows"].tensor("dense")[first : first + count]
        if Column.of(dense) != row or len(dense) != count:
            return None
        dense.view(-1)[::1024].zero_()  # in a product, threads would fault the same pages at once
        return dense

    def write(self, chunk: slice, logits: torch.Tensor | None, hidden: torch.Tensor | None) -> None:
        """Chunks come in order."""
        view, spans = self.group.view, self.group.spans
        if logits is not None:
            self._vocab_size = logits.shape[1]
        targets = self._targets[chunk]
        targets = targets.masked_fill(targets >= self._vocab_size, NO_TARGET)
        positions, seeds = (x[chunk] for x in self._streams) if view.sample else (None, None)
        arrays = apply_view(view, logits, targets, hidden, positions, seeds)
        self._put("rows", arrays, chunk.start, len(self.rows), spans)
        if view.max_pool and logits is not None:
            dtype = value_dtype(view, logits.dtype)
            if self.group.of_prompts:
                self._pool_prompts(logits, chunk.start, dtype)
            else:  # only the front knows which of these rows' tokens are delivered
                self._put(
                    "pooled", {"pooled": logits.to(dtype)}, chunk.start, len(self.rows), spans
                )

    def _pool_prompts(self, logits: torch.Tensor, first: int, dtype: torch.dtype) -> None:
        """One row for each span, which may run over several chunks."""
        spans = self.group.spans
        for index, span in enumerate(spans):
            begin, end = span.offset - first, span.offset + span.count - first
            if end <= 0 or begin >= len(logits):
                continue
            peak = logits[max(0, begin) : end].amax(0, keepdim=True)
            if begin < 0 and self._running_peak is not None:
                peak = peak.maximum(self._running_peak)
            self._running_peak = peak
            if end <= len(logits):
                self._put("pooled", {"pooled": peak.to(dtype)}, index, len(spans), self._row_each)

    @functools.cached_property
    def _row_each(self) -> list[Span]:
        return [span._replace(offset=i, count=1) for i, span in enumerate(self.group.spans)]

    @functools.cached_property
    def _streams(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's position within its part, and its seed."""
        counts = [span.count for span in self.group.spans]
        seeds, origins = self._upload(np.repeat(self.group.streams, counts, axis=0).T)
        return self._batch.positions[self.token_rows] - origins, seeds

    def _put(
        self, kind: str, arrays: dict[str, torch.Tensor], at: int, num_rows: int, spans: list[Span]
    ) -> None:
        columns = {name: Column.of(array) for name, array in arrays.items()}
        # `dense_rows` guessed the columns, but a model may go on to change its head's product.
        if at == 0 and (kind not in self.packets or self.packets[kind].columns != columns):
            self._allocate(kind, columns, num_rows, spans)
        self.packets[kind].write(at, arrays)

    def _allocate(
        self, kind: str, columns: dict[str, Column], num_rows: int, spans: list[Span]
    ) -> None:
        pinned = self._device.type != "cpu"
        self.packets[kind] = Packet.allocate(columns, num_rows, self._vocab_size, spans, pinned)
        self.packets[kind].head_id = self._head_id

    def _upload(self, values: Any) -> torch.Tensor:
        return upload(torch.from_numpy(np.ascontiguousarray(values, np.int64)), self._device)
