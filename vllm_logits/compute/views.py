"""Applies all the views of a chunk at once. Their options become arrays with an entry per row."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_logits.arrays import OPTIONS
from vllm_logits.compute import kernels
from vllm_logits.compute.device import Workspace, upload
from vllm_logits.compute.kernels.layout import Groups, Ragged, offsets_of
from vllm_logits.compute.plan import Piece
from vllm_logits.request.spec import check_vocabulary

_VALUES = operator.attrgetter(*OPTIONS)
_OWN_LAYOUT = {"top_k", "gather", "max_pool"}  # The kernels of these options choose their own rows.


class RowTable:
    """Holds the options of each row of a chunk, and uploads them to the device in one copy.

    Attributes:
        columns: The uploaded arrays, by name.
        requested: The options that any row asks for.
        largest_id: The largest id to gather.
        top, gather: The layouts of the top-k and the gathered values. Each row has its own count.
        draws: The layout of the sampled ids. It covers only the rows that sample.
        groups: The rows that `max_pool` covers.
    """

    def __init__(self, pieces: Sequence[Piece], pool_slots: Sequence[int], device: Any) -> None:
        """`pool_slots` has each segment's first row in the pass's `pooled`."""
        views = [piece.segment.view for piece in pieces]
        sizes = np.array([piece.size for piece in pieces])
        within = np.arange(sizes.sum()) - np.repeat(offsets_of(sizes)[:-1], sizes)

        def each_row(values: Sequence[Any], dtype: Any = np.int64) -> NDArray[Any]:
            return np.repeat(np.array(values, dtype), sizes, axis=-1)

        fields = list(zip(*(_VALUES(view.wanted) for view in views), strict=True))
        by_row = dict(zip(OPTIONS, each_row(fields), strict=True))
        top_k, gather, sample = by_row["top_k"], by_row["gather"], by_row["sample"]
        host = {"temperatures": each_row([view.temperature for view in views], np.float32)}
        host["top_offsets"] = offsets_of(top_k)
        self.requested = requested = {option for option in OPTIONS if by_row[option].any()}
        for option in requested - _OWN_LAYOUT:
            if not by_row[option].all():
                host[f"{option}_rows"] = np.flatnonzero(by_row[option])
        self.largest_id = 0
        if "gather" in requested:
            host["ids"], starts = _joined_ids(pieces)
            steps = gather * each_row([not view.gather_digest for view in views])
            host["id_starts"] = np.repeat(starts, sizes) + within * steps
            host["gather_offsets"] = offsets_of(gather)
            self.largest_id = int(host["ids"].max())
        if "sample" in requested:
            host["seeds"] = each_row([view.seed for view in views])[sample > 0]
            host["draw_offsets"] = offsets_of(sample[sample > 0])
        if pools := "max_pool" in requested:
            host |= _groups(pieces, pool_slots)

        self.columns = columns = upload(host, device)
        self.top = Ragged(top_k, columns["top_offsets"])
        self.gather = Ragged(gather, columns["gather_offsets"]) if gather.any() else None
        self.draws = Ragged(sample[sample > 0], columns["draw_offsets"]) if sample.any() else None
        self.groups = Groups(*(columns[x] for x in Groups._fields)) if pools else None

    def rows_with(self, option: str, array: torch.Tensor) -> torch.Tensor:
        """Returns the rows of `array` whose view has the option."""
        rows = self.columns.get(f"{option}_rows")
        return array if rows is None else array.index_select(0, rows)


def apply_views(
    table: RowTable,
    logits: torch.Tensor,
    target_ids: torch.Tensor,
    positions: Callable[[], torch.Tensor],
    pooled: torch.Tensor | None,
    workspace: Workspace,
) -> dict[str, torch.Tensor]:
    """Returns the arrays that come from `[R, V]` logits. Each holds only the rows that want it.

    `pooled` holds the running maxima of the pass, `[slots, V]`, and is updated in place.
    """
    # Admission checked k and the ids, but a head may be narrower than its configuration says.
    check_vocabulary(int(table.top.counts.max()), table.largest_id, logits.shape[1])
    backend, columns = kernels.backend_for(logits, table.top), table.columns
    arrays = backend.reduce(logits, target_ids, columns["temperatures"], table.top)._asdict()
    if "dense" in table.requested:
        arrays["dense"] = table.rows_with("dense", logits)
    if table.gather is not None:
        ids, starts = columns["ids"], columns["id_starts"]
        arrays["gathered"] = backend.gather(logits, ids, starts, table.gather)
    if table.groups is not None:
        backend.pool(logits, table.groups, pooled)
    if table.draws is not None:
        rows = table.rows_with("sample", logits)
        masses = workspace.empty("masses", rows.shape, torch.float32, rows.device)
        torch.sub(rows, rows.amax(1, keepdim=True).float(), out=masses)
        del rows
        masses.div_(table.rows_with("sample", columns["temperatures"])[:, None]).exp_()
        own = table.rows_with("sample", positions())
        arrays["sample_ids"] = backend.draw(masses, columns["seeds"], own, table.draws)
    return arrays


def _groups(pieces: Sequence[Piece], pool_slots: Sequence[int]) -> dict[str, NDArray[np.int64]]:
    """Returns the fields of `Groups` for these pieces, as host arrays."""
    groups, first = [], 0
    for index, segment, skipped, size in pieces:
        slot = pool_slots[index]
        if segment.view.wanted.max_pool and segment.pools_each_row:
            groups += [(first + i, first + i + 1, slot + skipped + i) for i in range(size)]
        elif segment.view.wanted.max_pool:
            groups.append((first, first + size, slot))
        first += size
    return dict(zip(Groups._fields, np.array(groups).T, strict=True))


def _joined_ids(pieces: Sequence[Piece]) -> tuple[NDArray[np.int32], list[int]]:
    """Returns the ids to gather, with each shared list once, and where each piece's ids begin."""
    lists: list[NDArray[np.int32]] = []
    starts, end, shared = [], 0, dict[bytes, int]()
    for piece in pieces:
        view = piece.segment.view
        if view.gather_digest in shared:
            starts.append(shared[view.gather_digest])
            continue
        ids, width = np.frombuffer(view.gather_ids, np.int32), view.wanted.gather
        if view.gather_digest:
            shared[view.gather_digest] = end
        else:
            first = piece.segment.first + piece.skipped
            ids = ids[first * width : (first + piece.size) * width]
        lists.append(ids)
        starts.append(end)
        end += len(ids)
    return np.concatenate(lists), starts
