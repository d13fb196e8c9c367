"""Compresses a record's top-k and sampled rows, bit for bit. docs/store.md specifies the format.

The transforms leave most high bytes at zero. zstd then gets one *byte plane* at a time: the lowest
byte of each value, then the next byte of each, and so on. All arithmetic wraps around.
"""

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_logits.arrays import ARRAYS
from vllm_logits.files import Tensors
from vllm_logits.request.columns import Column

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Integers = NDArray[np.signedinteger[Any]]

OPTIONS = ("top_k", "sample")
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# Higher levels look harder for repeats, which these bytes hardly have, and give larger frames.
_LEVEL = 1
# With this, a frame's header cannot make the decoder allocate a window of over 8 MiB.
_DECODING: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 23}


def names_to_pack(arrays: Tensors) -> list[str]:
    """Returns the top-k and sampled arrays, and if there are any, the targets and statistics."""
    options = {name: ARRAYS[name].option for name in arrays if name in ARRAYS}
    if not any(option in OPTIONS for option in options.values()):
        return []
    return [name for name, option in options.items() if option in (*OPTIONS, None)]


def pack(arrays: Tensors) -> bytes:
    """Returns one zstd frame, which holds the arrays in the order given."""
    values = {
        name: x.contiguous().view(_INTEGERS[x.itemsize]).numpy() for name, x in arrays.items()
    }
    has_gaps = False
    if "top_logits" in values:
        values["top_logits"] = drops = -_differences(_ordered(values["top_logits"]))
        # Tied logits come in the order of their ids, unless they only tie after rounding.
        is_tie, gaps = _ties(drops), _differences(ids := values["top_ids"])
        if has_gaps := bool(is_tie.any() and (ids >= 0).all() and (gaps[is_tie] > 0).all()):
            values["top_ids"] = np.where(is_tie, gaps, ids)
    compressor = zstd.ZstdCompressor(_LEVEL)
    pieces = [compressor.compress(bytes([has_gaps]), compressor.FLUSH_BLOCK)]
    for array in values.values():
        # Each plane ends a block, so that it gets a Huffman table of its own.
        for plane in array.reshape(-1, 1).view(np.uint8).T:
            pieces.append(compressor.compress(plane.tobytes(), compressor.FLUSH_BLOCK))
    return b"".join([*pieces, compressor.flush()])


def unpack(frame: bytes | memoryview, columns: Mapping[str, Column], rows: int) -> Tensors:
    """Reverses `pack`. It allocates for what the frame really holds, up to the expected size."""
    size = 1 + rows * sum(column.row_bytes for column in columns.values())
    decompressor = zstd.ZstdDecompressor(options=_DECODING)
    try:
        planes = np.frombuffer(decompressor.decompress(frame, min(size + 1, sys.maxsize)), np.uint8)
    except zstd.ZstdError as error:
        raise ValueError(str(error)) from None
    if len(planes) != size or not decompressor.eof:
        raise ValueError(f"it does not hold the {size:,} bytes of {rows:,} rows")

    values, at = {}, 1
    for name, (dtype, shape) in columns.items():
        joined = np.empty((count := rows * math.prod(shape), dtype.itemsize), np.uint8)
        for byte in range(dtype.itemsize):
            joined[:, byte] = planes[at : (at := at + count)]
        values[name] = joined.view(f"<i{dtype.itemsize}").reshape(rows, *shape)
    if (drops := values.get("top_logits")) is not None:
        values["top_logits"] = _ordered(-drops.cumsum(1, drops.dtype))
        if planes[0]:
            values["top_ids"] = _ids_of_gaps(values["top_ids"], _ties(drops))
    return {name: torch.from_numpy(x).view(columns[name].dtype) for name, x in values.items()}


def _ordered(bits: Integers) -> Integers:
    """Maps floats' bits to integers in the floats' order, and those back to the bits."""
    return bits ^ ((bits >> (8 * bits.itemsize - 1)) & np.iinfo(bits.dtype).max)


def _differences(values: Integers) -> Integers:
    """Returns each value less the one before it in its row. A row's first value stays."""
    return np.diff(values, prepend=values.dtype.type(0))


def _ties(drops: Integers) -> NDArray[np.bool_]:
    is_tie = drops == 0
    is_tie[:, 0] = False
    return is_tie


def _ids_of_gaps(gaps: Integers, is_tie: NDArray[np.bool_]) -> Integers:
    """Adds up the gaps within each run of ties. None is negative, so their sums never fall."""
    sums = gaps.cumsum(1, np.int64)
    before_run = np.maximum.accumulate((sums - gaps) * ~is_tie, 1)
    return (sums - before_run).astype(np.int32)
