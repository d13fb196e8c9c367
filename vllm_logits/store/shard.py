"""Reads and writes shards: consecutive records in a safetensors file, each with a checksum.

We do not read with the safetensors library, since it keeps a memory mapping open for each file, of
which a large store has too many.
"""

import hashlib
import json
import math
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_logits import files
from vllm_logits.arrays import AGGREGATES
from vllm_logits.logits import dtype_name, from_description, stored_arrays, version_for
from vllm_logits.protocol.wire import SAFETENSORS_DTYPES, RawArray, encode_safetensors
from vllm_logits.request.columns import Column
from vllm_logits.store import packing
from vllm_logits.store.record import Record, StoreError
from vllm_logits.transforms.sparse import SparseVector

_FORMAT = "vllm-logits/shard"
_ONE_FOR_EACH_RECORD = (*AGGREGATES, "sparse_ids", "sparse_weights")
_MOST_HEADER_BYTES = 128 << 20
_CODES = {dtype: code for code, dtype in SAFETENSORS_DTYPES.items()}
# A record's slice of a tensor begins where a column of `record_index` says. Any tensor that is not
# listed has an entry for each row. The last two columns are new in version 4.
_TOKENS, _ROWS, _IDS, _START, _CRC, _PACKED, _FIELDS = range(7)
_COLUMN_OF = {"token_ids": _TOKENS, "loss_mask": _TOKENS, "record_ids": _IDS}
_COLUMN_OF |= {"packed": _PACKED, "record_fields": _FIELDS}


def write(
    folder: Path, number: int, records: Sequence[Record], compress: bool = True
) -> dict[str, Any]:
    """Writes a shard, whose name includes its checksum. Returns its entry for the manifest."""
    has_gaps = any("positions" in stored_arrays(record.logits) for record in records)
    width = max(0 if record.sparse is None else len(record.sparse.ids) for record in records)
    arrays = [_arrays(record, has_gaps, max(1, width)) for record in records]
    kinds = {tuple((name, a.dtype, a.shape[1:]) for name, a in own.items()) for own in arrays}
    if len(kinds) > 1:
        raise StoreError("The rows changed their type or size part-way. Use one model.")
    # The header describes all the records, so their states must be from the same weights.
    if len({(record.logits.head_id, record.logits.norm_id) for record in records}) > 1:
        raise StoreError("The model's weights changed part-way. Use one model.")
    values = sorted(arrays[0].keys() - {"record_ids", "record_fields", "positions"})
    dtypes = {name: dtype_name(arrays[0][name].dtype) for name in values}
    metadata = {name: str(x) for name, x in records[0].logits.description().items()}
    del metadata["start"]  # Each record has its own, in the index.
    if compress and (names := packing.names_to_pack(arrays[0])):
        packed = {
            name: [_CODES[arrays[0][name].dtype], *arrays[0][name].shape[1:]] for name in names
        }
        metadata["packed"] = json.dumps(packed)
        for own in arrays:
            own["packed"] = _as_tensor(packing.pack({name: own.pop(name) for name in names}))
    is_newest = arrays[0].keys() & {"packed", "record_fields", "tail_logprobs"}
    version = "4" if is_newest else max("2", version_for(metadata))
    metadata = {"format": _FORMAT, "format_version": version} | metadata

    listing = []
    for record, own in zip(records, arrays, strict=True):
        sizes = len(record.token_ids), len(record.logits), len(own["record_ids"])
        later = [len(own.get(name, ())) for name in ("packed", "record_fields") if is_newest]
        listing.append((*sizes, record.logits.start, _crc(own, record.logits.start), *later))
    blocks = [(name, RawArray.of(own[name])) for name in arrays[0] for own in arrays]
    blocks.append(("record_index", RawArray.of(index := _record_index(listing))))
    header, body = encode_safetensors(metadata, blocks)

    digest = hashlib.sha256(header)
    for block in body:
        digest.update(block)
    path = folder / f"{number:06d}-{digest.hexdigest()[:8]}.safetensors"
    with files.replacing(path) as partial, partial.open("wb") as file:
        file.writelines([header, *body])
    return {
        "file": path.name,
        "bytes": len(header) + sum(map(len, body)),
        "sha256": digest.hexdigest(),
        "header_sha256": hashlib.sha256(header).hexdigest(),
        "records": len(records),
        "tokens": int(index[-1, _TOKENS]),
        "rows": int(index[-1, _ROWS]),
        "has_gaps": has_gaps,
        "is_compressed": "packed" in metadata,
        "dtypes": dtypes,
    }


def value_dtypes(entry: dict[str, Any]) -> dict[str, str]:
    """Returns those of a shard's dtypes that others must share. Older shards lack the tail."""
    return {name: dtype for name, dtype in entry["dtypes"].items() if name != "tail_logprobs"}


class Outline(NamedTuple):
    """A record's id, tokens, positions, mask and fields, without its logits."""

    id: str | int
    token_ids: np.ndarray
    positions: np.ndarray
    loss_mask: np.ndarray | None
    fields: dict[str, Any]


class Shard:
    """Reads records from the file, and checks each. It keeps only the header, and no open file."""

    def __init__(self, folder: Path, entry: dict[str, Any]) -> None:
        self._path = path = folder / Path(entry["file"]).name
        if not path.is_file():
            raise StoreError(f"The shard {path} is missing. Restore it from a copy.")
        if path.stat().st_size != entry["bytes"]:
            raise self._damaged(f"it has {path.stat().st_size:,} bytes, not {entry['bytes']:,}")
        with path.open("rb") as file:
            header = file.read(8)
            header += file.read(min(int.from_bytes(header, "little"), _MOST_HEADER_BYTES))
        if hashlib.sha256(header).hexdigest() != entry["header_sha256"]:
            raise self._damaged("its header does not match its checksum")
        self._sha256, self._header_size = entry["sha256"], len(header)
        self._tensors = json.loads(header[8:])
        self.metadata: dict[str, str] = self._tensors.pop("__metadata__")
        for name, tensor in self._tensors.items():
            size = math.prod(tensor["shape"]) * SAFETENSORS_DTYPES[tensor["dtype"]].itemsize
            if not 0 <= size <= entry["bytes"] - len(header) - tensor["data_offsets"][0]:
                raise self._damaged(f"its header gives {name} a size that the file does not have")
        packed = json.loads(self.metadata.get("packed", "{}")).items()
        self._packed = {x: Column(SAFETENSORS_DTYPES[y[0]], tuple(y[1:])) for x, y in packed}
        # Version 1 lists its records in the header, so its index and its ids are held in memory.
        self._listed: files.Tensors = {}
        if self.metadata["format_version"] == "1":
            self._listed = _read_listing(json.loads(self.metadata.pop("records")))

    def record(self, i: int) -> Record:
        with self._path.open("rb", buffering=0) as file:
            own, after = self._read(file.fileno(), "record_index", i, i + 2).tolist()
            columns = list(zip(own, after, strict=True))
            spans = dict.fromkeys(_ONE_FOR_EACH_RECORD, (i, i + 1))
            spans |= {name: columns[x] for name, x in _COLUMN_OF.items() if x < len(columns)}
            arrays = {
                name: self._read(file.fileno(), name, *spans.get(name, columns[_ROWS]))
                for name in (*self._tensors, *self._listed)
                if name != "record_index"
            }
        # The checksums of version 1 cover neither `start` nor the id.
        covered = {name: array for name, array in arrays.items() if name not in self._listed}
        if _crc(covered, 0 if self._listed else own[_START]) != own[_CRC]:
            raise self._damaged(f"record {i} does not match its checksum")
        if self._packed:
            frame, rows = arrays.pop("packed").numpy().data, after[_ROWS] - own[_ROWS]
            try:
                arrays |= packing.unpack(frame, self._packed, max(0, rows))
            except ValueError as error:
                raise self._damaged(f"record {i} cannot be decompressed ({error})") from None
        return _record(self.metadata | {"start": own[_START]}, arrays)

    def ids(self) -> list[str | int]:
        return self._lines("record_ids")

    def id_hashes(self) -> np.ndarray:
        """Returns `id_hash` of each record's id. These take far less memory than the ids."""
        return np.fromiter(map(id_hash, self.ids()), np.int64)

    def outlines(self) -> Iterator[Outline]:
        """Yields each record's outline. It skips the logits, and so cannot verify checksums."""
        index, token_ids = self._whole("record_index"), self._whole("token_ids")
        optional = ("positions", "loss_mask")
        positions, masks = (self._whole(x) if x in self._tensors else None for x in optional)
        fields = self._lines("record_fields") if "record_fields" in self._tensors else None
        for i, record_id in enumerate(self.ids()):
            tokens, rows = (slice(*index[i : i + 2, column]) for column in (_TOKENS, _ROWS))
            if not 0 <= rows.stop - rows.start <= len(token_ids):
                raise self._damaged("its index points outside it")
            counted = index[i, _START] + np.arange(rows.stop - rows.start)
            own = counted if positions is None else positions[rows]
            mask = None if masks is None else masks[tokens]
            yield Outline(record_id, token_ids[tokens], own, mask, fields[i] if fields else {})

    def verify(self) -> None:
        with self._path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != self._sha256:
                raise self._damaged("it does not match its checksum")

    def _lines(self, name: str) -> list[Any]:
        try:
            return list(map(json.loads, self._whole(name).tobytes().splitlines()))
        except (json.JSONDecodeError, UnicodeError):
            raise self._damaged(f"its {name} are not JSON") from None

    def _whole(self, name: str) -> np.ndarray:
        with self._path.open("rb", buffering=0) as file:
            return self._read(file.fileno(), name, 0, None).numpy()

    def _read(self, descriptor: int, name: str, first: int, stop: int | None) -> torch.Tensor:
        if name in self._listed:
            return self._listed[name][first:stop]
        count, *shape = (tensor := self._tensors[name])["shape"]
        stop = count if stop is None else stop
        if not 0 <= first <= stop <= count:
            raise self._damaged("its index points outside it")
        rows = torch.empty((stop - first, *shape), dtype=SAFETENSORS_DTYPES[tensor["dtype"]])
        offset = self._header_size + tensor["data_offsets"][0]
        offset += first * math.prod(shape) * rows.itemsize
        unread = memoryview(RawArray.of(rows).data)
        while unread:  # One read returns at most 2 GiB.
            if not (size := os.preadv(descriptor, [unread], offset)):
                raise self._damaged("it was cut short")
            unread, offset = unread[size:], offset + size
        return rows

    def _damaged(self, how: str) -> StoreError:
        return StoreError(f"The shard {self._path} is damaged: {how}. Restore it from a copy.")


def id_hash(record_id: str | int) -> int:
    """As in an export, 7 and "7" are one id. The hash differs from one process to another."""
    return hash(str(record_id))


def _arrays(record: Record, with_positions: bool, sparse_width: int) -> files.Tensors:
    arrays = record.logits.arrays() | {"token_ids": record.token_ids.int()}
    arrays["record_ids"] = _json_line(record.id)
    if record.fields:
        arrays["record_fields"] = _json_line(record.fields)
    if with_positions:
        arrays["positions"] = record.logits.positions.int()
    if record.loss_mask is not None:
        arrays["loss_mask"] = record.loss_mask.byte()
    if record.sparse is not None:
        padding = (0, sparse_width - len(record.sparse.ids))
        arrays["sparse_ids"] = torch.nn.functional.pad(record.sparse.ids.int(), padding, value=-1)
        arrays["sparse_weights"] = torch.nn.functional.pad(record.sparse.weights.half(), padding)
    return {name: a[None] if name in _ONE_FOR_EACH_RECORD else a for name, a in arrays.items()}


def _record(description: dict[str, Any], arrays: files.Tensors) -> Record:
    """Rebuilds a record from what `_arrays` made of it."""
    arrays = {name: a[0] if name in _ONE_FOR_EACH_RECORD else a for name, a in arrays.items()}
    record_id = json.loads(arrays.pop("record_ids").numpy().tobytes())
    line = arrays.pop("record_fields", None)
    fields = {} if line is None else json.loads(line.numpy().tobytes())
    token_ids, sparse = arrays.pop("token_ids").long(), None
    if "positions" in arrays:
        arrays["positions"] = arrays["positions"].long()
    if "sparse_ids" in arrays:
        ids, weights = arrays.pop("sparse_ids"), arrays.pop("sparse_weights")
        sparse = SparseVector(ids[ids >= 0].long(), weights[ids >= 0].float())
    mask = arrays.pop("loss_mask").bool() if "loss_mask" in arrays else None
    return Record(record_id, token_ids, from_description(description, arrays), sparse, mask, fields)


def _json_line(value: Any) -> torch.Tensor:
    return _as_tensor(json.dumps(value).encode() + b"\n")


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _record_index(listing: Sequence[Sequence[int]]) -> torch.Tensor:
    """Returns the index, which ends with the totals. `listing` has counts in place of offsets."""
    table = torch.tensor(listing)
    index = torch.cat([torch.zeros_like(table[:1]), table.cumsum(0)])
    index[:-1, [_START, _CRC]], index[-1, [_START, _CRC]] = table[:, [_START, _CRC]], 0
    return index


def _read_listing(records: list[list[Any]]) -> files.Tensors:
    """Converts the record list of a version 1 header into `record_ids` and `record_index`."""
    ids, tokens, rows, starts, crcs = zip(*records, strict=True)
    lines = list(map(_json_line, ids))
    listing = list(zip(tokens, rows, map(len, lines), starts, crcs, strict=True))
    return {"record_ids": torch.cat(lines), "record_index": _record_index(listing)}


def _crc(arrays: files.Tensors, crc: int) -> int:
    for name in sorted(arrays):
        crc = zlib.crc32(RawArray.of(arrays[name]).data, crc)
    return crc
