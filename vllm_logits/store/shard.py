"""Reads and writes shards: consecutive records in a safetensors file, each with a checksum.

We do not use the safetensors library here. Its writer would first concatenate the records, and its
reader keeps a memory mapping open for each file, of which a large store has too many.
"""

import hashlib
import itertools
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
from vllm_logits.logits import dtype_name, from_description, stored_arrays
from vllm_logits.store.record import Record, StoreError
from vllm_logits.transforms.sparse import SparseVector

_FORMAT = {"format": "vllm-logits/shard", "format_version": "2"}
_DTYPES = files.SAFETENSORS_DTYPES | {"U8": torch.uint8}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_ONE_FOR_EACH_RECORD = (*AGGREGATES, "sparse_ids", "sparse_weights")
_MOST_HEADER_BYTES = 128 << 20


def write(folder: Path, number: int, records: Sequence[Record]) -> dict[str, Any]:
    """Writes a shard, whose name includes its checksum. Returns its entry for the manifest."""
    has_gaps = any("positions" in stored_arrays(record.logits) for record in records)
    width = max(0 if record.sparse is None else len(record.sparse.ids) for record in records)
    arrays = [_arrays(record, has_gaps, max(1, width)) for record in records]
    kinds = [{name: (a.dtype, a.shape[1:]) for name, a in own.items()} for own in arrays]
    if any(kind != kinds[0] for kind in kinds):
        raise StoreError("The rows changed their type or size part-way. Use one model.")
    # A row of the index has a record's first token, row and id byte, then its `start` and its CRC.
    index, firsts = [], [0, 0, 0]
    for record, own in zip(records, arrays, strict=True):
        index.append([*firsts, record.logits.start, _crc(own, record.logits.start)])
        sizes = len(record.token_ids), len(record.logits), len(own["record_ids"])
        firsts = [first + size for first, size in zip(firsts, sizes, strict=True)]
    pieces = {name: [own[name] for own in arrays] for name in arrays[0]}
    pieces["record_index"] = [torch.tensor([*index, [*firsts, 0, 0]])]
    # Wider types come first, which leaves each array aligned.
    pieces = dict(sorted(pieces.items(), key=lambda item: -item[1][0].itemsize))
    header = _header(pieces, records[0].logits.description())

    entry: dict[str, Any] = {"file": f"{number:06d}"}
    with (
        files.replacing(folder / entry["file"], lambda: folder / entry["file"]) as partial,
        partial.open("wb") as file,
    ):
        digest = hashlib.sha256()
        for piece in (memoryview(header), *map(_bytes, itertools.chain(*pieces.values()))):
            file.write(piece)
            digest.update(piece)
        entry["file"] += f"-{digest.hexdigest()[:8]}.safetensors"
        values = sorted(arrays[0].keys() - {"record_ids", "positions"})
        return entry | {
            "bytes": file.tell(),
            "sha256": digest.hexdigest(),
            "header_sha256": hashlib.sha256(header).hexdigest(),
            "records": len(records),
            "tokens": firsts[0],
            "rows": firsts[1],
            "has_gaps": has_gaps,
            "dtypes": {name: dtype_name(arrays[0][name].dtype) for name in values},
        }


class Outline(NamedTuple):
    """A record's id, tokens and positions, without its logits."""

    id: str | int
    token_ids: np.ndarray
    positions: np.ndarray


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
        self._metadata = self._tensors.pop("__metadata__")
        # Version 1 lists its records in the header, and not in tensors.
        self._listed: tuple[list[str | int], np.ndarray] | None = None
        if self._metadata["format_version"] == "1":
            self._listed = _read_listing(json.loads(self._metadata.pop("records")))

    def record(self, i: int) -> Record:
        with self._path.open("rb", buffering=0) as file:
            if self._listed is None:
                own, after = self._read(file.fileno(), "record_index", i, i + 2).tolist()
            else:
                own, after = self._listed[1][i : i + 2].tolist()
            tokens, rows, id_bytes = zip(own[:3], after[:3], strict=True)
            spans = dict.fromkeys(_ONE_FOR_EACH_RECORD, (i, i + 1))
            spans |= {"token_ids": tokens, "record_ids": id_bytes}
            arrays = {
                name: self._read(file.fileno(), name, *spans.get(name, rows))
                for name in self._tensors
                if name != "record_index"
            }
        start, crc = own[3:]
        if _crc(arrays, start if self._listed is None else 0) != crc:
            raise self._damaged(f"record {i} does not match its checksum")
        if self._listed is None:
            record_id = json.loads(bytes(_bytes(arrays.pop("record_ids"))))
        else:
            record_id = self._listed[0][i]
        return _record(record_id, self._metadata | {"start": start}, arrays)

    def ids(self) -> list[str | int]:
        if self._listed is not None:
            return self._listed[0]
        return [json.loads(line) for line in self._whole("record_ids").tobytes().splitlines()]

    def outlines(self) -> Iterator[Outline]:
        """Yields each record's outline. It skips the logits, and so cannot verify checksums."""
        index = self._whole("record_index") if self._listed is None else self._listed[1]
        token_ids = self._whole("token_ids")
        positions = self._whole("positions") if "positions" in self._tensors else None
        for record_id, (own, after) in zip(self.ids(), itertools.pairwise(index), strict=True):
            rows = own[3] + np.arange(after[1] - own[1])
            rows = rows if positions is None else positions[own[1] : after[1]]
            yield Outline(record_id, token_ids[own[0] : after[0]], rows)

    def verify(self) -> None:
        with self._path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != self._sha256:
                raise self._damaged("it does not match its checksum")

    def _whole(self, name: str) -> np.ndarray:
        with self._path.open("rb", buffering=0) as file:
            return self._read(file.fileno(), name, 0, self._tensors[name]["shape"][0]).numpy()

    def _read(self, descriptor: int, name: str, first: int, stop: int) -> torch.Tensor:
        count, *shape = (tensor := self._tensors[name])["shape"]
        if not 0 <= first <= stop <= count:
            raise self._damaged("its index points outside it")
        rows = torch.empty((stop - first, *shape), dtype=_DTYPES[tensor["dtype"]])
        offset = self._header_size + tensor["data_offsets"][0]
        offset += first * math.prod(shape) * rows.itemsize
        unread = _bytes(rows)
        while unread:  # One read returns at most 2 GiB.
            if not (size := os.preadv(descriptor, [unread], offset)):
                raise self._damaged("it was cut short")
            unread, offset = unread[size:], offset + size
        return rows

    def _damaged(self, how: str) -> StoreError:
        return StoreError(f"The shard {self._path} is damaged: {how}. Restore it from a copy.")


def _arrays(record: Record, with_positions: bool, sparse_width: int) -> files.Tensors:
    line = bytearray(json.dumps(record.id).encode() + b"\n")
    arrays = record.logits.arrays() | {"token_ids": record.token_ids.int()}
    arrays["record_ids"] = torch.frombuffer(line, dtype=torch.uint8)
    if with_positions:
        arrays["positions"] = record.logits.positions.int()
    if record.sparse is not None:
        padding = (0, sparse_width - len(record.sparse.ids))
        arrays["sparse_ids"] = torch.nn.functional.pad(record.sparse.ids.int(), padding, value=-1)
        arrays["sparse_weights"] = torch.nn.functional.pad(record.sparse.weights.half(), padding)
    return {name: a[None] if name in _ONE_FOR_EACH_RECORD else a for name, a in arrays.items()}


def _record(record_id: str | int, description: dict[str, Any], arrays: files.Tensors) -> Record:
    """Rebuilds a record from what `_arrays` made of it."""
    arrays = {name: a[0] if name in _ONE_FOR_EACH_RECORD else a for name, a in arrays.items()}
    token_ids, sparse = arrays.pop("token_ids").long(), None
    if "positions" in arrays:
        arrays["positions"] = arrays["positions"].long()
    if "sparse_ids" in arrays:
        ids, weights = arrays.pop("sparse_ids"), arrays.pop("sparse_weights")
        sparse = SparseVector(ids[ids >= 0].long(), weights[ids >= 0].float())
    return Record(record_id, token_ids, from_description(description, arrays), sparse)


def _header(pieces: dict[str, list[torch.Tensor]], description: dict[str, Any]) -> bytes:
    metadata = _FORMAT | {name: str(x) for name, x in description.items() if name != "start"}
    entries: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, arrays in pieces.items():
        entries[name] = {
            "dtype": _CODES[arrays[0].dtype],
            "shape": [sum(map(len, arrays)), *arrays[0].shape[1:]],
            "data_offsets": [end, end := end + sum(array.nbytes for array in arrays)],
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _read_listing(records: list[list[Any]]) -> tuple[list[str | int], np.ndarray]:
    """Converts the record list of a version 1 header into ids and a `record_index`."""
    ids, tokens, rows, starts, crcs = zip(*records, strict=True)
    firsts = np.cumsum([[0, *tokens], [0, *rows], [0] * (len(ids) + 1)], axis=1)
    return list(ids), np.stack([*firsts, [*starts, 0], [*crcs, 0]], axis=1)


def _crc(arrays: files.Tensors, first_value: int) -> int:
    crc = first_value
    for name in sorted(arrays):
        crc = zlib.crc32(_bytes(arrays[name]), crc)
    return crc


def _bytes(array: torch.Tensor) -> memoryview:
    if not array.numel():
        return memoryview(b"")
    return array.contiguous().view(-1).view(torch.uint8).numpy().data
