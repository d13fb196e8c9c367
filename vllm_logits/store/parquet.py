"""Exports a store as one Parquet file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from vllm_logits import files, kernels
from vllm_logits.logits import NO_TARGET, version_for
from vllm_logits.store.dataset import Store
from vllm_logits.store.record import Record, StoreError

_GROUP_BYTES = 64 << 20
_NO_PROBABILITY = -1e9  # Axolotl pads with this value, since -inf would make its loss NaN.

Layout = Literal["records", "axolotl"]
Row = dict[str, Any]


def export(store: Store, path: Path, layout: Layout, top_k: int | None) -> None:
    if not len(store):
        raise StoreError(f"{store.path} has no records to export.")
    has_gaps = any(shard.get("has_gaps") for shard in store.manifest["shards"])
    rows = (
        _axolotl(store, record, top_k) if layout == "axolotl" else _plain(record, has_gaps)
        for record in store
    )
    settings, version = store.manifest["settings"], "1"
    if layout == "records":  # Version 2 only adds the columns of positions and sparse vectors.
        least = "2" if has_gaps or settings.get("sparse") else "1"
        version = max(least, version_for(settings["view"]))
    metadata = {"format": f"vllm-logits/{layout}", "format_version": version}
    metadata |= {name: str(settings[name]) for name in ("model", "revision")}
    tables = (_table(group).replace_schema_metadata(metadata) for group in _groups(rows))
    first = next(tables)
    with files.replacing(path) as partial, pq.ParquetWriter(partial, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _plain(record: Record, with_positions: bool) -> Row:
    row: Row = {"id": str(record.id)}
    if record.sparse is not None:
        ids, weights = record.sparse
        return row | {"sparse_ids": ids.int(), "sparse_weights": weights}
    row |= {"input_ids": record.token_ids.int()} | record.logits.description()
    row |= {"positions": record.logits.positions.int()} if with_positions else {}
    row |= {} if record.loss_mask is None else {"loss_mask": record.loss_mask}
    return row | record.logits.arrays()


def _axolotl(store: Store, record: Record, top_k: int | None) -> Row:
    """Returns a record for Axolotl, which shifts `labels` itself but not the `target_` columns."""
    rows = record.logits
    stored_k = 0 if rows.top_ids is None else rows.top_ids.shape[1]
    if top_k and top_k > stored_k and rows.dense is not None:
        rows = kernels.reduce(rows.dense, rows.target_ids, top_k, rows.temperature)
    elif top_k and top_k > stored_k and rows.hidden is not None and store.head is not None:
        rows = store.head.view(rows, top_k=top_k)
    elif not stored_k or (top_k or 0) > stored_k:
        raise StoreError(
            f"The axolotl layout needs top-k logits, and this store has {stored_k} a row. Give "
            "--top-k: at most that many, or any number if the store has dense or hidden rows."
        )
    arrays, length = rows.arrays(), len(record.token_ids)
    ids, values = arrays["top_ids"][:, :top_k], arrays["top_logits"][:, :top_k].float()
    # The last position predicts no token of the text, so it gets no target.
    positions = record.logits.positions[record.logits.positions < length - 1]
    count, shape = len(positions), (length, ids.shape[1])
    row = {
        "input_ids": record.token_ids.int(),
        "attention_mask": torch.ones(length, dtype=torch.int8),
        "labels": torch.full((length,), NO_TARGET),
        "target_token_ids": torch.zeros(shape, dtype=torch.int32),
        "target_logprobs": torch.full(shape, _NO_PROBABILITY),
        "target_mask": torch.zeros(shape, dtype=torch.int8),
    }
    row["labels"][positions + 1] = arrays["target_ids"][:count]
    row["target_token_ids"][positions] = ids[:count].int()
    logprobs = (values[:count] / rows.temperature).log_softmax(1)
    row["target_logprobs"][positions] = logprobs.clamp(min=_NO_PROBABILITY)
    row["target_mask"][positions] = logprobs.isfinite().to(torch.int8)
    return row


def _groups(rows: Iterator[Row]) -> Iterator[list[Row]]:
    group, size = [], 0
    for row in rows:
        group.append(row)
        size += sum(getattr(value, "nbytes", 0) + 500 for value in row.values())
        if size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _table(rows: list[Row]) -> Any:
    return pa.table({name: _column([row[name] for row in rows]) for name in rows[0]})


def _column(values: list[Any]) -> Any:
    """Returns an Arrow column. Tensors become nested lists, with no Python object per number."""
    if not isinstance(values[0], torch.Tensor):
        return pa.array(values)
    joined = torch.cat(values)
    column = pa.array((joined.float() if joined.is_floating_point() else joined).numpy().ravel())
    for size in reversed(joined.shape[1:]):
        column = pa.ListArray.from_arrays(np.arange(0, len(column) + 1, size), column)
    return pa.ListArray.from_arrays(np.cumsum([0, *map(len, values)]), column)
