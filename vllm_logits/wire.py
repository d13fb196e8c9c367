"""Replies that hold `Logits`, as bytes: JSON with base64 or nested lists, or one safetensors file.

Encoders yield bounded pieces, so that a server never holds a second copy of a large result.
"""

import math
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import orjson
import pybase64
import torch

from vllm_logits.checks import VALUE_DTYPES
from vllm_logits.files import SAFETENSORS_DTYPES
from vllm_logits.logits import STORED_NAMES, Logits, described, dtype_name, stored_arrays
from vllm_logits.outputs import ATTRIBUTES

PIECE_BYTES = 3 << 18  # a multiple of 3, so that pieces of base64 join without padding

_FORMAT = "vllm-logits/reply"
_VERSIONS = ("1", "2")  # the second only adds `positions`
_DTYPES = VALUE_DTYPES | {"int32": torch.int32, "int64": torch.int64}
_CODES = {dtype: code for code, dtype in SAFETENSORS_DTYPES.items()}
# Nested lists do not say what type they had. All but these are read as float32.
_INTEGER_ARRAYS = {
    "top_ids": np.int32,
    "sample_ids": np.int32,
    "target_ids": np.int64,
    "positions": np.int64,
    "target_ranks": np.int32,
}

Piece = bytes | memoryview


def encode_json(reply: dict[str, Any], encoding: str) -> Iterator[Piece]:
    """`Logits` anywhere in the reply take the given encoding; a bare tensor is a nested list."""
    marker, results = uuid.uuid4().hex, []

    def set_aside(value: Logits | torch.Tensor) -> str:
        results.append(value)
        return marker

    first, *texts = _dumps(reply, set_aside).split(f'"{marker}"'.encode())
    yield first
    encode_array = _base64 if encoding == "base64" else _nested_list
    for result, text in zip(results, texts, strict=True):
        if isinstance(result, Logits):
            yield _dumps(result.description())[:-1]
            for name, array in stored_arrays(result).items():
                yield f',"{name}":'.encode()
                yield from encode_array(array)
            yield b"}"
        else:
            yield from _nested_list(result)
        yield text


def encode_binary(reply: dict[str, Any]) -> tuple[int, Iterator[Piece]]:
    """The length of a safetensors file, and its pieces, which share the tensors' memory."""
    arrays = [
        (f"{prefix}{field}.{name}", array)
        for prefix, holder, field in _places(reply)
        for name, array in stored_arrays(holder[field]).items()
    ]
    arrays.sort(key=lambda item: -item[1].itemsize)  # which leaves each one aligned
    response = _dumps(reply, Logits.description).decode()
    version = _VERSIONS[any(name.endswith(".positions") for name, _ in arrays)]
    metadata = {"format": _FORMAT, "format_version": version, "response": response}
    entries: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, array in arrays:
        offsets = [end, end := end + array.nbytes]
        entries[name] = {
            "dtype": _CODES[array.dtype],
            "shape": [*array.shape],
            "data_offsets": offsets,
        }
    header = _dumps(entries)
    header += b" " * (-len(header) % 8)

    def pieces() -> Iterator[Piece]:
        yield len(header).to_bytes(8, "little") + header
        for _, array in arrays:
            yield from _raw_pieces(array)

    return 8 + len(header) + end, pieces()


def decode_json(reply: dict[str, Any]) -> dict[str, Any]:
    """Turns each result of a parsed reply or stream chunk into `Logits`, in place."""
    for _, holder, field in _places(reply):
        holder[field] = decode_result(holder[field])
    return reply


def decode_result(result: dict[str, Any]) -> Logits:
    arrays = {name: _decode_array(name, result[name]) for name in STORED_NAMES if name in result}
    return described(result, arrays)


class BinaryDecoder:
    """Takes a binary reply piece by piece. Each byte is copied once, to where its tensor stays."""

    def __init__(self) -> None:
        self._header = bytearray()
        self._entries: dict[str, Any] | None = None
        self._awaited: list[tuple[int, int, str]] = []  # each array's bytes; the next one last
        self._arrays: dict[str, Any] = {}
        self._received = 0  # bytes after the header

    def feed(self, piece: Piece) -> None:
        data = memoryview(piece) if self._entries is not None else self._read_header(piece)
        first, self._received = self._received, self._received + len(data)
        while self._awaited:
            begin, end, name = self._awaited[-1]
            own = data[max(0, begin - first) : end - first]
            if len(own) == end - begin:
                self._arrays[name] = bytearray(own)
            elif own:
                if name not in self._arrays:
                    self._arrays[name] = np.empty(end - begin, np.uint8).data
                done = max(0, first - begin)
                self._arrays[name][done : done + len(own)] = own
            if end > self._received:
                return
            self._awaited.pop()

    def finish(self) -> dict[str, Any]:
        """The reply, with `Logits` in it."""
        if (entries := self._entries) is None or self._awaited:
            raise ValueError("the reply is cut short")
        reply: dict[str, Any] = orjson.loads(entries["__metadata__"]["response"])
        for prefix, holder, field in _places(reply):
            arrays, path = {}, f"{prefix}{field}."
            for name in STORED_NAMES:
                if entry := entries.get(path + name):
                    dtype = SAFETENSORS_DTYPES[entry["dtype"]]
                    arrays[name] = _tensor(self._arrays[path + name], dtype, entry["shape"])
            holder[field] = described(holder[field], arrays)
        return reply

    def _read_header(self, piece: Piece) -> memoryview:
        """Returns what follows it."""
        self._header += piece
        end = 8 + int.from_bytes(self._header[:8], "little")
        if len(self._header) < end:
            return memoryview(b"")
        entries = self._entries = orjson.loads(self._header[8:end])
        if (version := entries["__metadata__"]["format_version"]) not in _VERSIONS:
            raise ValueError(f"the reply's format version is {version}; upgrade vllm-logits")
        arrays = ((name, entry) for name, entry in entries.items() if name != "__metadata__")
        self._awaited = sorted(((*e["data_offsets"], name) for name, e in arrays), reverse=True)
        return memoryview(self._header)[end:]


def most_bytes(dtype: torch.dtype, count: int, encoding: str) -> int:
    """The most that `count` values can take on the wire."""
    if encoding == "json":  # -0.0000123456789 and a comma; or an id, a comma and brackets
        return count * (18 if dtype.is_floating_point else 10)
    return math.ceil(count * dtype.itemsize * (4 / 3 if encoding == "base64" else 1))


def _places(reply: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each result's path, the object that holds it, and its field there."""
    choices = ((f"choices.{i}.", choice) for i, choice in enumerate(reply.get("choices") or ()))
    for prefix, holder in (("", reply), *choices):
        for field in ATTRIBUTES.values():
            if holder.get(field) is not None:
                yield prefix, holder, field


def _dumps(value: Any, default: Callable[[Any], Any] | None = None) -> bytes:
    """vLLM's `prompt_logprobs` have integers as keys."""
    options = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_NON_STR_KEYS
    return orjson.dumps(value, default, options)


def _raw_pieces(array: torch.Tensor) -> Iterator[memoryview]:
    # numpy has no bfloat16.
    values = (array.view(torch.int16) if array.dtype is torch.bfloat16 else array).numpy()
    if values.size:
        raw = np.ascontiguousarray(values).data.cast("B")
        for first in range(0, len(raw), PIECE_BYTES):
            yield raw[first : first + PIECE_BYTES]


def _base64(array: torch.Tensor) -> Iterator[Piece]:
    yield _dumps({"dtype": dtype_name(array.dtype), "shape": [*array.shape]})[:-1] + b',"data":"'
    yield from map(pybase64.b64encode, _raw_pieces(array))
    yield b'"}'


def _nested_list(array: torch.Tensor) -> Iterator[Piece]:
    rows = max(1, PIECE_BYTES // 12 // max(1, math.prod(array.shape[1:])))
    yield b"["
    for first in range(0, len(array), rows):
        block = array[first : first + rows]
        values = (block.float() if block.is_floating_point() else block).contiguous().numpy()
        text = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]
        # orjson writes null for whatever strict JSON has no number for.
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
    return torch.from_numpy(np.array(array, _INTEGER_ARRAYS.get(name, np.float32)))


def _tensor(raw: memoryview | bytearray, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    if len(raw) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{len(raw)} bytes do not make a {dtype_name(dtype)} array of {shape}")
    if not raw:
        return torch.empty(shape, dtype=dtype)
    flat = torch.frombuffer(raw, dtype=dtype)
    return flat if len(shape) == 1 else flat.view(*shape)
