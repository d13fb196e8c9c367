"""Reduces the rows of an aggregate, such as `pooled`, as they arrive in the front end."""

import torch

from vllm_logits.arrays import Aggregation
from vllm_logits.compute.results import Bytes, as_rows
from vllm_logits.request.columns import Column


class RunningAggregate:
    """Keeps the newest generated rows out of the total, since a stop string may cut some off."""

    def __init__(self, column: Column, how: Aggregation) -> None:
        self.column, self._how = column, how
        self.clear()

    def clear(self) -> None:
        self._total: torch.Tensor | None = None
        self._newest: torch.Tensor | None = None

    def add(self, raw: Bytes, may_be_cut: bool) -> None:
        """Adds rows, and may keep `raw`."""
        self._total, self._newest = self._with(self._newest), as_rows(raw, self.column)
        if not may_be_cut:
            self._total, self._newest = self._with(self._newest), None

    def read(self, cut: int) -> torch.Tensor:
        """Returns the aggregate of all but the last `cut` rows."""
        newest = None if self._newest is None else self._newest[: max(0, len(self._newest) - cut)]
        if (total := self._with(newest)) is None:
            return torch.full(self.column.shape, self._how.identity, dtype=self.column.dtype)
        return total

    def _with(self, rows: torch.Tensor | None) -> torch.Tensor | None:
        if rows is None or not len(rows):
            return self._total
        reduced = self._how.reduce(rows, 0)
        return reduced if self._total is None else self._how.merge(reduced, self._total)
