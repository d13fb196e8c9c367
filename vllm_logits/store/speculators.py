"""Exports a store of layers as the folder from which speculators trains a drafter offline."""

import json
import shutil
import uuid
from pathlib import Path
from typing import NamedTuple

import datasets
import pyarrow as pa
import torch

from vllm_logits.files import Format
from vllm_logits.store.dataset import Store
from vllm_logits.store.record import Record, StoreError

_FORMAT = Format("vllm-logits/speculators", 1, "vllm-logits export")
_TYPES = {
    "id": pa.string(),
    "input_ids": pa.large_list(pa.int32()),
    "loss_mask": pa.large_list(pa.uint8()),
    "seq_len": pa.int64(),
}


class Exported(NamedTuple):
    """The layers that a drafter takes as input, and the ids of records with an empty mask."""

    input_layers: list[int]
    left_out: list[str | int]


def export(store: Store, folder: Path) -> Exported:
    """Writes the folder whole or not at all."""
    layers = _sorted_layers(store)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise StoreError(f"{folder} already exists. Give a new or empty folder.")
    partial = folder.absolute().parent / f".{uuid.uuid4().hex}.partial"
    try:
        (partial / "hidden_states").mkdir(parents=True)
        left_out = _write(store, layers, partial)
        partial.replace(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return Exported(layers[:-1], left_out)


def _sorted_layers(store: Store) -> list[int]:
    """vLLM gives a drafter its layers in ascending order, and the last layer is its target."""
    last = store.manifest["settings"].get("num_blocks")
    layers = sorted(store[0].logits.layers or ())
    if len(layers) < 2 or layers[-1] != last:
        raise StoreError(
            f"The speculators layout needs the drafter's input layers and the model's last layer, "
            f"and {store.path} has {layers or 'no layers'}. Dump with --layers, and end the list "
            "with -1, as in --layers 2,15,27,-1."
        )
    return layers


def _write(store: Store, layers: list[int], folder: Path) -> list[str | int]:
    columns: dict[str, list[object]] = {name: [] for name in _TYPES}
    left_out = []
    for record in store:
        mask, rows, number = _checked_mask(record), record.logits, len(columns["id"])
        if not mask.any():
            left_out.append(record.id)
            continue
        states = rows.residuals[:, [rows.layers.index(layer) for layer in layers]]
        tensors = {"token_ids": record.token_ids, "hidden_states": states}
        file = folder / "hidden_states" / f"hs_{number}.safetensors"
        _FORMAT.save(file, tensors, {"layers": str(layers)})
        values = str(record.id), record.token_ids.int().numpy(), mask.byte().numpy(), len(mask)
        for column, value in zip(columns.values(), values, strict=True):
            column.append(value)
    if not columns["id"]:
        raise StoreError(
            f"No record of {store.path} has a token to learn from. Dump with --assistant-only "
            "--all-positions, which says why a chat has no turn of the assistant."
        )
    # The loader compares tensors, so the dataset must say that it gives tensors.
    table = pa.table({name: pa.array(values, _TYPES[name]) for name, values in columns.items()})
    datasets.Dataset(table).with_format("torch").save_to_disk(folder)
    facts = {"format": _FORMAT.name, "format_version": _FORMAT.version, "layers": layers}
    facts |= {name: store.manifest["settings"][name] for name in ("model", "revision")}
    (folder / "export.json").write_text(json.dumps(facts, indent=1) + "\n")
    return left_out


def _checked_mask(record: Record) -> torch.Tensor:
    if record.loss_mask is None or len(record.logits) != len(record.token_ids):
        raise StoreError(
            f"A drafter needs states at every position, and record {record.id!r} has them at "
            f"{len(record.logits):,} of {len(record.token_ids):,}. Dump with --all-positions, and "
            "without --start or --generate."
        )
    return record.loss_mask
