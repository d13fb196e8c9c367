"""One shard: consecutive records in a safetensors file, with a checksum for each."""

import functools
import hashlib
import itertools
import json
import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_logits import files
from vllm_logits.logits import Logits, described, dtype_name

_FORMAT = {"format": "vllm-logits/shard", "format_version": "1"}


class StoreError(ValueError):
    """A store cannot be read, or continued."""


@dataclass(frozen=True)
class Record:
    id: str | int
    token_ids: torch.Tensor
    logits: Logits


class Outline(NamedTuple):
    """What is known of a record before it is scored."""

    id: str | int
    tokens: int
    rows: int
    start: int


def write(
    folder: Path, number: int, outlines: Sequence[Outline], records: Iterable[Record]
) -> dict[str, Any]:
    """Returns the shard's entry for the manifest. Its checksum is part of its name.

    The outlines fix where everything goes, so each record is written as it comes.
    """
    entry: dict[str, Any] = {"file": f"{number:06d}"}
    with (
        files.replacing(folder / entry["file"], lambda: folder / entry["file"]) as partial,
        partial.open("r+b") as file,
    ):
        layout, crcs = None, []
        for _, record in zip(outlines, records, strict=True):
            arrays = _arrays(record)
            layout = layout or _Layout(outlines, arrays, record.logits.description())
            for name, array in arrays.items():
                file.seek(layout.take(name, array))
                file.write(_bytes(array))
            crcs.append(_crc(arrays))
        assert layout is not None, "a shard needs a record"
        file.seek(0)
        file.write(header := layout.header(crcs))
        file.seek(0)
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
        entry["file"] += f"-{checksum[:8]}.safetensors"
        return entry | {
            "bytes": file.tell(),
            "sha256": checksum,
            "header_sha256": hashlib.sha256(header).hexdigest(),
            "records": len(outlines),
            "tokens": sum(outline.tokens for outline in outlines),
            "rows": sum(outline.rows for outline in outlines),
            "dtypes": {name: dtype_name(array.dtype) for name, array in sorted(arrays.items())},
        }


class _Layout:
    """Where each tensor lies in the file, and how far it has been filled."""

    def __init__(
        self, outlines: Sequence[Outline], first: files.Tensors, description: dict[str, Any]
    ) -> None:
        self._outlines = outlines
        self._metadata = _FORMAT | {k: str(v) for k, v in description.items() if k != "start"}
        counts = {"token_ids": sum(each.tokens for each in outlines), "pooled": len(outlines)}
        rows, end = sum(each.rows for each in outlines), 0
        codes = {dtype: code for code, dtype in files.SAFETENSORS_DTYPES.items()}
        self._tensors: dict[str, Any] = {}
        for name, array in sorted(first.items(), key=lambda item: -item[1].itemsize):  # aligned
            shape = [counts.get(name, rows), *array.shape[1:]]
            offsets = [end, end := end + math.prod(shape) * array.itemsize]
            self._tensors[name] = {
                "dtype": codes[array.dtype],
                "shape": shape,
                "data_offsets": offsets,
            }
        self._next = {name: each["data_offsets"][0] for name, each in self._tensors.items()}
        self._header_size = math.ceil(len(self._json([2**32] * len(outlines))) / 8) * 8

    def take(self, name: str, array: torch.Tensor) -> int:
        self._next[name] += array.nbytes
        return 8 + self._header_size + self._next[name] - array.nbytes

    def header(self, crcs: list[int]) -> bytes:
        if self._next != {name: each["data_offsets"][1] for name, each in self._tensors.items()}:
            raise StoreError("The rows changed their type or size part-way. Use one model.")
        return self._header_size.to_bytes(8, "little") + self._json(crcs).ljust(self._header_size)

    def _json(self, crcs: list[int]) -> bytes:
        compact = functools.partial(json.dumps, separators=(",", ":"))
        index = compact([[*each, crc] for each, crc in zip(self._outlines, crcs, strict=True)])
        return compact(
            self._tensors | {"__metadata__": self._metadata | {"records": index}}
        ).encode()


class Shard:
    """Maps the file, and checks each record as it is read."""

    def __init__(self, folder: Path, entry: dict[str, Any]) -> None:
        self._path = path = folder / Path(entry["file"]).name
        if not path.is_file():
            raise StoreError(f"The shard {path} is missing. Restore it from a copy.")
        if path.stat().st_size != entry["bytes"]:
            raise self._damaged(f"it has {path.stat().st_size:,} bytes, not {entry['bytes']:,}")
        self._content = np.memmap(path, mode="r")
        header = _header(self._content.data)
        if hashlib.sha256(header).hexdigest() != entry["header_sha256"]:
            raise self._damaged("its header does not match its checksum")
        self._sha256, self._data = entry["sha256"], self._content[len(header) :]
        self._tensors = json.loads(header[8:])
        self._metadata = self._tensors.pop("__metadata__")
        self._index = json.loads(self._metadata.pop("records"))
        self._first_tokens, self._first_rows = (
            [0, *itertools.accumulate(record[column] for record in self._index)]
            for column in (1, 2)
        )

    def record(self, i: int) -> Record:
        record_id, _, _, start, crc = self._index[i]
        special = {"token_ids": self._first_tokens[i : i + 2], "pooled": [i, i + 1]}
        arrays = {
            name: self._rows(tensor, *special.get(name, self._first_rows[i : i + 2]))
            for name, tensor in self._tensors.items()
        }
        if _crc(arrays) != crc:
            raise self._damaged(f"record {record_id!r} does not match its checksum")
        token_ids = arrays.pop("token_ids").long()
        if "pooled" in arrays:
            arrays["pooled"] = arrays["pooled"][0]
        return Record(record_id, token_ids, described(self._metadata | {"start": start}, arrays))

    def verify(self) -> None:
        if hashlib.sha256(self._content.data).hexdigest() != self._sha256:
            raise self._damaged("it does not match its checksum")

    def _rows(self, tensor: dict[str, Any], first: int, stop: int) -> torch.Tensor:
        """A copy, so that the caller may write to it."""
        (begin, end), (count, *shape) = tensor["data_offsets"], tensor["shape"]
        size = (end - begin) // count
        raw = torch.from_numpy(np.array(self._data[begin + first * size : begin + stop * size]))
        return raw.view(files.SAFETENSORS_DTYPES[tensor["dtype"]]).view(stop - first, *shape)

    def _damaged(self, how: str) -> StoreError:
        return StoreError(f"The shard {self._path} is damaged: {how}. Restore it from a copy.")


def _arrays(record: Record) -> files.Tensors:
    arrays = record.logits.arrays() | {"token_ids": record.token_ids.int()}
    return arrays | {"pooled": arrays["pooled"][None]} if "pooled" in arrays else arrays


def _crc(arrays: files.Tensors) -> int:
    crc = 0
    for name in sorted(arrays):
        crc = zlib.crc32(_bytes(arrays[name]), crc)
    return crc


def _bytes(array: torch.Tensor) -> memoryview:
    return array.contiguous().view(torch.uint8).numpy().data


def _header(content: bytes | memoryview) -> bytes:
    return bytes(content[: min(8 + int.from_bytes(content[:8], "little"), 128 << 20)])
