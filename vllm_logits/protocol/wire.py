"""Encodes and decodes replies with `Logits`: as JSON (base64 or nested lists), or as safetensors.

Encoders yield bounded pieces, so that a server never holds a second copy of a large result.
"""

import itertools
import math
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import orjson
import pybase64
import torch

from vllm_logits.arrays import ARRAYS
from vllm_logits.logits import (
    STORED_NAMES,
    Logits,
    dtype_name,
    from_description,
    stored_arrays,
    version_for,
)
from vllm_logits.outputs import ATTRIBUTES

PIECE_BYTES = 3 << 18  # This is a multiple of 3, so that base64 pieces join without padding.
SAFETENSORS_DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
}

_FORMAT = "vllm-logits/reply"
_VERSIONS = ("1", "2", "3")
_DTYPES = {dtype_name(dtype): dtype for dtype in SAFETENSORS_DTYPES.values()}
_CODES = {dtype: code for code, dtype in SAFETENSORS_DTYPES.items()}
# Nested lists carry no dtype, so they are read as these types. Logits are read as float32.
_LIST_DTYPES = {name: dtype_name(x.dtype or torch.float32) for name, x in ARRAYS.items()}
_LIST_DTYPES["positions"] = "int64"

Bytes = bytes | bytearray | memoryview


class _Entry(msgspec.Struct, gc=False):
    """One tensor in the header of a safetensors file."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _HeaderItem(_Entry, gc=False):
    """What a reader finds under a key of that header: a tensor, or else the metadata."""

    dtype: str = ""
    shape: tuple[int, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)
    format_version: str = ""
    response: str = ""
    key: str = ""  # The reader fills this in.


class RawArray(msgspec.Struct, gc=False):
    """The bytes of a tensor. A reply may have thousands, which the garbage collector skips."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    data: bytearray | memoryview

    @classmethod
    def of(cls, array: torch.Tensor) -> "RawArray":
        # numpy has no bfloat16.
        values = (array.view(torch.int16) if array.dtype is torch.bfloat16 else array).numpy()
        data = np.ascontiguousarray(values).data.cast("B") if values.size else memoryview(b"")
        return cls(array.dtype, tuple(array.shape), data)


@dataclass(slots=True)
class RawRows:
    """A `Logits` held as its description and the bytes of its arrays.

    A server that only forwards rows uses this: for a short prompt, tensors cost more than sending.
    """

    description: dict[str, Any]
    arrays: dict[str, RawArray]

    @classmethod
    def of(cls, rows: "Logits | RawRows") -> "RawRows":
        if isinstance(rows, RawRows):
            return rows
        arrays = {name: RawArray.of(array) for name, array in stored_arrays(rows).items()}
        return cls(rows.description(), arrays)

    def __len__(self) -> int:
        return self.arrays["target_ids"].shape[0]

    def __getitem__(self, rows: slice) -> Logits:
        arrays = {name: _tensor(a.data, a.dtype, a.shape) for name, a in self.arrays.items()}
        return from_description(self.description, arrays)[rows]


def encode_json(reply: dict[str, Any], encoding: str) -> Iterator[Bytes]:
    """Yields the reply as JSON, with results in `encoding` and bare tensors as nested lists."""
    marker, results = uuid.uuid4().hex, []

    def placeholder(value: Logits | RawRows | torch.Tensor) -> str:
        results.append(value)
        return marker

    first, *texts = _dumps(reply, placeholder).split(f'"{marker}"'.encode())
    yield first
    for result, text in zip(results, texts, strict=True):
        if isinstance(result, torch.Tensor):
            yield from _nested_list(result)
        else:
            yield _dumps((rows := RawRows.of(result)).description)[:-1]
            for name, array in rows.arrays.items():
                yield f',"{name}":'.encode()
                if encoding == "base64":
                    yield from _base64(array)
                else:
                    yield from _nested_list(_tensor(array.data, array.dtype, array.shape))
            yield b"}"
        yield text


def encode_binary(reply: dict[str, Any]) -> tuple[int, Iterator[Bytes]]:
    """Returns the length and the pieces of a safetensors file. Large rows are not copied."""
    arrays, names = list[tuple[str, RawArray]](), set[str]()
    for prefix, holder, field in _places(reply):
        own = (rows := RawRows.of(holder[field])).arrays
        names.update(own, rows.description)
        arrays += zip(map(f"{prefix}{field}.".__add__, own), own.values(), strict=True)
    names.discard("tail_logprobs")  # Older clients skip this array, and so can read the reply.
    response = _dumps(reply, _description).decode()
    metadata = {"format": _FORMAT, "format_version": version_for(names), "response": response}
    header, body = encode_safetensors(metadata, arrays)
    size = sum(map(len, body))
    pieces = [b"".join(body)] if size <= PIECE_BYTES else itertools.chain(*map(_raw_pieces, body))
    return len(header) + size, itertools.chain([header], pieces)


def encode_safetensors(
    metadata: dict[str, str], blocks: Iterable[tuple[str, RawArray]]
) -> tuple[bytes, list[Bytes]]:
    """Returns the header of a safetensors file, and the data that follows it, without a copy.

    Consecutive blocks with the same name become one tensor, with the rows of them all.
    """
    # Wider types come first, which leaves each tensor aligned.
    by_width: dict[int, list[tuple[str, RawArray]]] = {8: [], 4: [], 2: [], 1: []}
    for block in blocks:
        by_width[block[1].dtype.itemsize].append(block)
    entries: dict[str, Any] = {"__metadata__": metadata}
    body, end = list[Bytes](), 0
    for name, array in itertools.chain(*by_width.values()):
        shape, begin, end = array.shape, end, end + len(array.data)
        if name in entries:
            begin, rows = entries[name].data_offsets[0], entries[name].shape[0]
            shape = (rows + shape[0], *shape[1:])
        entries[name] = _Entry(_CODES[array.dtype], shape, (begin, end))
        body.append(array.data)
    header = msgspec.json.encode(entries)
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header, body


def decode_json(reply: dict[str, Any]) -> dict[str, Any]:
    """Turns each result of a parsed reply or stream chunk into `Logits`, in place."""
    for _, holder, field in _places(reply):
        holder[field] = decode_result(holder[field])
    return reply


def decode_result(result: dict[str, Any]) -> Logits:
    arrays = {name: _decode_array(name, result[name]) for name in STORED_NAMES if name in result}
    return from_description(result, arrays)


class BinaryDecoder:
    """Decodes a binary reply as it arrives. Each byte is copied once, into its final tensor."""

    def __init__(self) -> None:
        self._header = bytearray()
        self._response: str | None = None
        # These arrays are incomplete, and the next one is last.
        self._awaited: list[_HeaderItem] = []
        self._partial = memoryview(b"")  # This holds the next array, if it spans several pieces.
        self._results: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        self._received = 0  # This counts the bytes after the header.

    def feed(self, piece: Bytes) -> None:
        data = memoryview(piece) if self._response is not None else self._read_header(piece)
        first, self._received = self._received, self._received + len(data)
        while self._awaited:
            entry = self._awaited[-1]
            begin, end = entry.data_offsets
            raw: bytearray | memoryview
            if first <= begin and end <= self._received:
                raw = bytearray(data[begin - first : end - first])
            else:
                if first <= begin:
                    self._partial = np.empty(end - begin, np.uint8).data
                raw, done = self._partial, max(0, first - begin)
                own = data[max(0, begin - first) : end - first]
                raw[done : done + len(own)] = own
                if end > self._received:
                    return
            result, _, name = entry.key.rpartition(".")
            if name in STORED_NAMES:
                self._results[result][name] = _tensor(
                    raw, SAFETENSORS_DTYPES[entry.dtype], entry.shape
                )
            self._awaited.pop()

    def finish(self) -> dict[str, Any]:
        """Returns the reply, with `Logits` in it."""
        if self._response is None or self._awaited:
            raise ValueError("the reply is cut short")
        reply: dict[str, Any] = orjson.loads(self._response)
        for prefix, holder, field in _places(reply):
            holder[field] = from_description(holder[field], self._results[prefix + field])
        return reply

    def _read_header(self, piece: Bytes) -> memoryview:
        """Adds a piece to the header. Once that is complete, returns the bytes after it."""
        self._header += piece
        end = 8 + int.from_bytes(self._header[:8], "little")
        if len(self._header) < end:
            return memoryview(b"")
        entries = msgspec.json.decode(self._header[8:end], type=dict[str, _HeaderItem])
        metadata = entries.pop("__metadata__")
        if (version := metadata.format_version) not in _VERSIONS:
            raise ValueError(f"the reply's format version is {version}; upgrade vllm-logits")
        self._response = metadata.response
        for key, entry in entries.items():
            entry.key = key
        self._awaited = sorted(entries.values(), key=attrgetter("data_offsets"), reverse=True)
        return memoryview(self._header)[end:]


def most_bytes(dtype: torch.dtype, count: int, encoding: str) -> int:
    """Returns the most bytes that `count` values can take on the wire."""
    if encoding == "json":  # The longest are "-0.0000123456789," and an id with brackets.
        return count * (18 if dtype.is_floating_point else 10)
    return math.ceil(count * dtype.itemsize * (4 / 3 if encoding == "base64" else 1))


def _places(reply: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yields each result's path in the reply, the dict that holds it, and its key there."""
    choices = ((f"choices.{i}.", choice) for i, choice in enumerate(reply.get("choices") or ()))
    for prefix, holder in (("", reply), *choices):
        for field in ATTRIBUTES.values():
            if holder.get(field) is not None:
                yield prefix, holder, field


def _dumps(value: Any, default: Callable[[Any], Any] | None = None) -> bytes:
    """Returns JSON. Integer keys are allowed, since vLLM's `prompt_logprobs` have them."""
    options = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_NON_STR_KEYS
    return orjson.dumps(value, default, options)


def _description(rows: Logits | RawRows) -> dict[str, Any]:
    return rows.description if isinstance(rows, RawRows) else rows.description()


def _raw_pieces(data: Bytes) -> Iterable[Bytes]:
    if len(data) <= PIECE_BYTES:
        return (data,)
    whole = memoryview(data)
    return (whole[first : first + PIECE_BYTES] for first in range(0, len(data), PIECE_BYTES))


def _base64(array: RawArray) -> Iterator[Bytes]:
    yield _dumps({"dtype": dtype_name(array.dtype), "shape": array.shape})[:-1] + b',"data":"'
    yield from map(pybase64.b64encode, _raw_pieces(array.data))
    yield b'"}'


def _nested_list(array: torch.Tensor) -> Iterator[Bytes]:
    rows = max(1, PIECE_BYTES // 12 // max(1, math.prod(array.shape[1:])))
    yield b"["
    for first in range(0, len(array), rows):
        block = array[first : first + rows]
        values = (block.float() if block.is_floating_point() else block).contiguous().numpy()
        text = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]
        # orjson writes null for NaN and infinities, which JSON lacks. We send them as strings.
        if b"null" in text:
            odd = values[~np.isfinite(values)]
            names = np.where(np.isnan(odd), b'"nan"', np.where(odd > 0, b'"inf"', b'"-inf"'))
            text = text.replace(b"null", b"%b") % tuple(names.tolist())
        yield b"," + text if first else text
    yield b"]"


def _decode_array(name: str, array: Any) -> torch.Tensor:
    if isinstance(array, dict):
        raw = pybase64.b64decode_as_bytearray(array["data"], validate=True)
        return _tensor(raw, _DTYPES[array["dtype"]], array["shape"])
    # numpy reads "-inf", "inf" and "nan" as the numbers that they name.
    return torch.from_numpy(np.array(array, _LIST_DTYPES[name]))


def _tensor(raw: memoryview | bytearray, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    if len(raw) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{len(raw)} bytes do not make a {dtype_name(dtype)} array of {shape}")
    if not raw:
        return torch.empty(shape, dtype=dtype)
    flat = torch.frombuffer(raw, dtype=dtype)
    return flat if len(shape) == 1 else flat.view(*shape)
