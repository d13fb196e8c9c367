"""Exports a store as one Parquet file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from vllm_logits import files
from vllm_logits.logits import version_for
from vllm_logits.store import axolotl
from vllm_logits.store.dataset import Store
from vllm_logits.store.record import Record, StoreError

_GROUP_BYTES = 64 << 20

Layout = Literal["records", "axolotl"]
Row = dict[str, Any]


def export(store: Store, path: Path, layout: Layout, top_k: int | None) -> None:
    if not len(store):
        raise StoreError(f"{store.path} has no records to export.")
    has_gaps = any(shard.get("has_gaps") for shard in store.manifest["shards"])
    # A store that was begun by an older release has the tail only in its later shards.
    has_tail = all("tail_logprobs" in shard["dtypes"] for shard in store.manifest["shards"])
    rows = (
        axolotl.row_of(store, record, top_k)
        if layout == "axolotl"
        else _plain(record, has_gaps, has_tail)
        for record in store
    )
    settings, version = store.manifest["settings"], "1"
    if layout == "records":  # Each version only adds columns.
        least = "2" if has_gaps or settings.get("sparse") else "1"
        least = "4" if has_tail or settings.get("keep") else least
        version = max(least, version_for(settings["view"]))
    metadata = {"format": f"vllm-logits/{layout}", "format_version": version}
    metadata |= {name: str(settings[name]) for name in ("model", "revision")}
    if layout == "axolotl":
        metadata["temperature"] = str(axolotl.temperature_of(store))
    tables = (_table(group).replace_schema_metadata(metadata) for group in _groups(rows))
    first = next(tables)
    with files.replacing(path) as partial, pq.ParquetWriter(partial, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _plain(record: Record, with_positions: bool, with_tail: bool) -> Row:
    row: Row = {"id": str(record.id)}
    if record.fields:  # A field's type may differ between records, which a column cannot hold.
        row["fields"] = json.dumps(record.fields)
    if record.sparse is not None:
        ids, weights = record.sparse
        return row | {"sparse_ids": ids.int(), "sparse_weights": weights}
    row |= {"input_ids": record.token_ids.int()} | record.logits.description()
    row |= {"positions": record.logits.positions.int()} if with_positions else {}
    row |= {} if record.loss_mask is None else {"loss_mask": record.loss_mask}
    arrays = record.logits.arrays().items()
    return row | {name: array for name, array in arrays if with_tail or name != "tail_logprobs"}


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
