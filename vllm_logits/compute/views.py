"""Applies every view of a chunk at once. Each option is a column of a table, with a row each."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_logits.compute import kernels
from vllm_logits.compute.device import Workspace, upload
from vllm_logits.compute.kernels.layout import Ragged, offsets_of
from vllm_logits.compute.plan import Piece
from vllm_logits.request.spec import check_vocabulary


class RowTable:
    """The options of each row of a chunk, on the device after one copy.

    Attributes:
        top, gather: How many values each row asks for.
        draws: The same, for only the rows that sample.
    """

    def __init__(self, pieces: Sequence[Piece], pool_slots: Sequence[int], device: Any) -> None:
        """`pool_slots` has each segment's first row in the pass's `pooled`."""
        views = [piece.segment.view for piece in pieces]
        sizes = np.array([piece.size for piece in pieces])
        within = np.arange(sizes.sum()) - np.repeat(offsets_of(sizes)[:-1], sizes)

        def each_row(values: Sequence[Any], dtype: Any = np.int64) -> NDArray[Any]:
            return np.repeat(np.array(values, dtype), sizes, axis=-1)

        # The first six fields of `Wanted` are numbers.
        fields = list(zip(*(view.wanted[:6] for view in views), strict=True))
        dense, top_k, gather, sample, max_pool, hidden = each_row(fields)
        host = {"temperatures": each_row([view.temperature for view in views], np.float32)}
        host["top_offsets"] = offsets_of(top_k)
        chosen = {"dense": dense, "sample": sample, "max_pool": max_pool, "hidden": hidden}
        self._asked = {option: bool(column.any()) for option, column in chosen.items()}
        for option, column in chosen.items():
            if self._asked[option] and not column.all():
                host[f"{option}_rows"] = np.flatnonzero(column)
        self._largest_id = 0
        if gather.any():
            lists = [_ids_of(piece) for piece in pieces]
            steps = gather * each_row([view.gathers_by_row for view in views])
            starts = offsets_of(np.array([len(ids) for ids in lists]))[:-1]
            host["ids"] = np.concatenate(lists)
            host["id_starts"] = np.repeat(starts, sizes) + within * steps
            host["gather_offsets"] = offsets_of(gather)
            self._largest_id = int(host["ids"].max())
        if sample.any():
            host["seeds"] = each_row([view.seed for view in views])[sample > 0]
            host["draw_offsets"] = offsets_of(sample[sample > 0])
        if max_pool.any():
            slots = each_row([pool_slots[piece.index] for piece in pieces])
            own = each_row([piece.segment.pools_each_row for piece in pieces])
            slots += own * (within + each_row([piece.skipped for piece in pieces]))
            host["pool_slots"] = slots[max_pool > 0]

        self._columns = columns = upload(host, device)
        self.top = Ragged(top_k, columns["top_offsets"])
        self.gather = Ragged(gather, columns["gather_offsets"]) if gather.any() else None
        self.draws = Ragged(sample[sample > 0], columns["draw_offsets"]) if sample.any() else None

    def __getitem__(self, column: str) -> torch.Tensor:
        return self._columns[column]

    def asks(self, option: str) -> bool:
        return self._asked[option]

    def rows_with(self, option: str, array: torch.Tensor) -> torch.Tensor:
        """Those rows of `array` whose view has the option."""
        rows = self._columns.get(f"{option}_rows")
        return array if rows is None else array.index_select(0, rows)

    def check(self, vocab_size: int) -> None:
        """A model's head may turn out narrower than its configuration said."""
        check_vocabulary(int(self.top.counts.max()), self._largest_id, vocab_size)


def apply_views(
    table: RowTable,
    logits: torch.Tensor,
    target_ids: torch.Tensor,
    positions: Callable[[], torch.Tensor],
    workspace: Workspace,
) -> dict[str, torch.Tensor]:
    """The arrays that come from `[R, V]` logits. Each holds only the rows that ask for it."""
    table.check(logits.shape[1])
    backend = kernels.backend_for(logits, table.top)
    arrays = backend.reduce(logits, target_ids, table["temperatures"], table.top)._asdict()
    if table.asks("dense"):
        arrays["dense"] = table.rows_with("dense", logits)
    if table.gather is not None:
        arrays["gathered"] = backend.gather(logits, table["ids"], table["id_starts"], table.gather)
    if table.draws is not None:
        rows = table.rows_with("sample", logits)
        masses = workspace.empty("masses", rows.shape, torch.float32, rows.device)
        torch.sub(rows, rows.amax(1, keepdim=True).float(), out=masses)
        del rows
        masses.div_(table.rows_with("sample", table["temperatures"])[:, None]).exp_()
        own = table.rows_with("sample", positions())
        arrays["sample_ids"] = backend.draw(masses, table["seeds"], own, table.draws)
    return arrays


def pool(table: RowTable, logits: torch.Tensor, pooled: torch.Tensor) -> None:
    """Raises each row of `pooled` to the highest of the logits that belong to it."""
    rows = table.rows_with("max_pool", logits)
    pooled.scatter_reduce_(0, table["pool_slots"][:, None].expand_as(rows), rows, "amax")


def _ids_of(piece: Piece) -> NDArray[np.int32]:
    view = piece.segment.view
    ids = np.frombuffer(view.gather_ids, np.int32)
    if not view.gathers_by_row:
        return ids
    first = piece.segment.first + piece.skipped
    return ids[first * view.wanted.gather : (first + piece.size) * view.wanted.gather]
