"""Applies all the views of a chunk at once. Their options become arrays with an entry per row."""

import itertools
import operator
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_logits.arrays import OPTIONS
from vllm_logits.compute import kernels, plan
from vllm_logits.compute.device import Workspace, upload
from vllm_logits.compute.kernels.layout import Groups, Ragged, offsets_of
from vllm_logits.compute.segments import Integers, Segments
from vllm_logits.request.spec import check_vocabulary

_OWN_LAYOUT = {"gather", "max_pool", "layers"}  # These options choose their own rows.
_ID_BYTES = 4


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

    def __init__(self, segments: Segments, chunk: slice, device: torch.device) -> None:
        by_row = segments.options.take(segments.owners[chunk])
        top_k, gather, sample = by_row["top_k"], by_row["gather"], by_row["sample"]
        host = {"temperatures": by_row["temperature"], "top_offsets": offsets_of(top_k)}
        self.requested = requested = {x for x in OPTIONS if np.count_nonzero(by_row[x])}
        for option in requested - _OWN_LAYOUT:
            if not by_row[option].all():
                host[f"{option}_rows"] = np.flatnonzero(by_row[option])
        self.largest_id = 0
        if gathers := "gather" in requested:
            host["ids"], host["id_starts"] = _joined_ids(segments, chunk, by_row)
            host["gather_offsets"] = offsets_of(gather)
            self.largest_id = int(host["ids"].max())
        if samples := "sample" in requested:
            host["seeds"] = by_row["seed"][sample > 0]
            host["draw_offsets"] = offsets_of(sample[sample > 0])
        if pools := "max_pool" in requested:
            host |= _groups(segments, chunk)

        self.columns = columns = upload(host, device)
        self.top = Ragged(top_k, columns["top_offsets"])
        self.gather = Ragged(gather, columns["gather_offsets"]) if gathers else None
        self.draws = Ragged(sample[sample > 0], columns["draw_offsets"]) if samples else None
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
    gathered: torch.Tensor | None,
) -> dict[str, torch.Tensor]:
    """Returns the arrays that come from `[R, V]` logits. Each holds only the rows that want it.

    Args:
        pooled: The running maxima of the pass, `[slots, V]`. They are updated in place.
        gathered: The place of that array in the results, if the kernel may write there directly.
    """
    # Admission checked k and the ids, but a head may be narrower than its configuration says.
    check_vocabulary(int(table.top.counts.max()), table.largest_id, logits.shape[1])
    backend, columns = kernels.backend_for(logits, table.top), table.columns
    arrays = backend.reduce(logits, target_ids, columns["temperatures"], table.top)._asdict()
    if "top_k" in table.requested:
        arrays["tail_logprobs"] = table.rows_with("top_k", arrays["tail_logprobs"])
    if "dense" in table.requested:
        arrays["dense"] = table.rows_with("dense", logits)
    if table.gather is not None:
        ids, starts = columns["ids"], columns["id_starts"]
        arrays["gathered"] = backend.gather(logits, ids, starts, table.gather, gathered)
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


def _groups(segments: Segments, chunk: slice) -> dict[str, Integers]:
    """Returns the fields of `Groups` for this chunk, as host arrays."""
    owners = segments.owners[chunk]
    slots = offsets_of(segments.pool_slots)[owners]
    if segments.pools_each_row:
        slots += segments.within[chunk]
        firsts = np.arange(len(owners))
    else:
        firsts = np.flatnonzero(np.diff(owners, prepend=-1))
    stops, is_pooled = np.append(firsts[1:], len(owners)), segments.options["max_pool"] > 0
    groups = np.stack([firsts, stops, slots[firsts]])[:, is_pooled[owners[firsts]]]
    return dict(zip(Groups._fields, groups, strict=True))


def _joined_ids(
    segments: Segments, chunk: slice, by_row: NDArray[np.void]
) -> tuple[NDArray[np.int32], Integers]:
    """Returns the ids to gather, with each distinct list once, and where each row's ids begin."""
    owners = segments.owners[chunk]
    first = owners[0]
    lists = list(map(operator.attrgetter("gather_ids"), segments.views[first : owners[-1] + 1]))
    skipped = np.zeros_like(owners)
    if by_row["has_ids_by_row"].any():  # Only a prompt has these, so no decode step loops here.
        for index, rows in plan.pieces(segments, chunk):
            if (view := segments.views[index]).has_ids_by_row:
                width, count = view.wanted.gather, rows.stop - rows.start
                begin = (segments.firsts[index] + segments.within[rows.start]) * width * _ID_BYTES
                lists[index - first] = view.gather_ids[begin : begin + count * width * _ID_BYTES]
                skipped[rows.start - chunk.start :][:count] = np.arange(count) * width
    distinct = dict.fromkeys(lists)
    places = dict(zip(distinct, itertools.accumulate(map(len, distinct), initial=0), strict=False))
    starts = np.fromiter(map(places.get, lists), np.int64, len(lists)) // _ID_BYTES
    return np.frombuffer(b"".join(distinct), np.int32), starts[owners - first] + skipped
