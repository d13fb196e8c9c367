"""Launches the Triton kernels on a GPU, once they have agreed with the reference on that GPU."""

import functools
import importlib
import math
import sys
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_logits.compute.kernels import reference
from vllm_logits.compute.kernels.layout import Groups, Ragged, Reduction, offsets_of
from vllm_logits.logits import NO_TARGET

_TILE, _BLOCK = 4096, 512
_MOST_IN_REGISTERS = 1 << 14
# A kernel is compiled for each of these sizes. For a larger k, torch finds the top k.
_TOP_K_SIZES = (32, 128, 512, 1024)
_KEY_BITS = {torch.float32: 32, torch.float16: 19, torch.bfloat16: 16}
_MINUS_INFINITY_BITS = {torch.float32: -(1 << 23), torch.float16: -1024, torch.bfloat16: -128}


class _Shape(NamedTuple):
    """The sizes that the kernels are compiled for. All are powers of two, or 0.

    A row has at most `tiles` tiles, and at most `groups` groups of `group` logits. `k` is 0 if the
    kernels leave out the top k.
    """

    tiles: int
    group: int
    groups: int
    k: int


# This maps each checked configuration to the type of its error, or to None if it passed.
_verdicts: dict[tuple[torch.device, torch.dtype, _Shape], type[Exception] | None] = {}


def is_verified(device: torch.device, dtype: torch.dtype, vocab_size: int, top_k: int) -> bool:
    """Returns whether the kernels give right results for these sizes.

    The first call for a shape compiles it, and waits for the device to check a few rows. A wrong
    value disables the kernels for all shapes. Any other failure disables only its own shape.
    """
    if ArithmeticError in _verdicts.values():
        return False
    if (key := (device, dtype, _shape(vocab_size, top_k))) not in _verdicts:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False
        try:
            _check(device, dtype, vocab_size, top_k)
            _verdicts[key] = None
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The values differ, Triton is missing, or it cannot compile.
            _verdicts[key] = type(error)
            warnings.warn(
                f"vllm-logits is using its slower torch kernel, since its Triton kernels failed "
                f"their check on {device}. {type(error).__name__}: {error}",
                RuntimeWarning,
                stacklevel=3,
            )
    return _verdicts[key] is None


def top_k_classes(largest: int) -> list[int]:
    """Returns one k for each compiled variant that a top_k of up to `largest` can need."""
    return sorted({min(size, largest) for size in (0, *_TOP_K_SIZES)})


def largest_top_k(vocab_size: int, top: Ragged) -> int:
    """Returns the largest k among these rows that the kernels can handle."""
    limit = max((k for k in _TOP_K_SIZES if _shape(vocab_size, k).k), default=0)
    return int(top.counts[top.counts <= limit].max(initial=0))


def reduce(
    logits: torch.Tensor, target_ids: torch.Tensor, temperatures: torch.Tensor, top: Ragged
) -> Reduction:
    """Implements `reference.reduce`. Under Triton's interpreter, all these take CPU tensors."""
    logits, result = _aligned_rows(logits), Reduction.empty(logits, top)
    rows, vocab_size = logits.shape
    if not rows:
        return result
    shape = _shape(vocab_size, largest_top_k(vocab_size, top))
    tiles, source = math.ceil(vocab_size / _TILE), (_bits(logits), logits.stride(0))
    sums = logits.new_empty((rows, tiles, 4), dtype=torch.float32)
    groups = tiles * _TILE // shape.group if shape.k else 1
    keys = logits.new_empty((rows, groups), dtype=torch.int32)
    by_row, tiling = (target_ids.contiguous(), temperatures, sums), (_TILE, shape.group)
    _launch("sweep", (rows * tiles,), *source, vocab_size, *by_row, keys, *tiling, shape.k > 0)
    if shape.k:
        groups_of = (*source, vocab_size, keys, groups, top.offsets)
        outputs = (keys.new_empty((rows, 2, shape.k)), result.top_ids, _bits(result.top_logits))
        sizes = (shape.group, shape.groups, shape.k, _KEY_BITS[logits.dtype])
        warps = min(16, max(4, shape.groups // 1024, shape.k * shape.group // 512))
        _launch("select", (rows,), *groups_of, *outputs, *sizes, num_warps=warps)
    reference.fill_top(logits, top, np.flatnonzero(top.counts > shape.k), result)
    inputs = (*source, vocab_size, *by_row, top.offsets, result.top_ids, result.tail_logprobs)
    statistics = (result.target_logits, result.target_ranks, result.logsumexp, result.entropy)
    _launch("finish", (rows,), *inputs, *statistics, _TILE, shape.tiles, num_warps=8)
    return result


def gather(
    logits: torch.Tensor,
    ids: torch.Tensor,
    id_starts: torch.Tensor,
    layout: Ragged,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    integers = torch.int32 if logits.itemsize == 4 else torch.int16
    rows, lowest = _aligned_rows(logits).view(integers), _MINUS_INFINITY_BITS[logits.dtype]
    gathered = rows.new_empty(layout.total) if out is None else out.view(integers)
    inputs = (rows, rows.stride(0), ids, id_starts, layout.offsets)
    _launch("pick", (len(rows),), *inputs, gathered, lowest, _BLOCK)
    return gathered.view(logits.dtype)


def draw(
    masses: torch.Tensor, seeds: torch.Tensor, positions: torch.Tensor, layout: Ragged
) -> torch.Tensor:
    rows, vocab_size = masses.shape
    depth = (vocab_size - 1).bit_length()
    tree = (masses.contiguous(), masses.new_empty((rows, vocab_size + depth)), vocab_size, depth)
    ids = masses.new_empty(layout.total, dtype=torch.int32)
    _launch("descend", (rows,), *tree, seeds, positions, layout.offsets, ids, _BLOCK, num_warps=8)
    return ids


def pool(logits: torch.Tensor, groups: Groups, pooled: torch.Tensor) -> None:
    rows, vocab_size = _bits(_aligned_rows(logits)), logits.shape[1]
    grid = (len(groups.slots), math.ceil(vocab_size / _BLOCK))
    _launch("raise_peaks", grid, rows, rows.stride(0), vocab_size, *groups, _bits(pooled), _BLOCK)


def _launch(kernel: str, grid: tuple[int, ...], *arguments: Any, **options: int) -> None:
    """Launches a kernel on the device of its first argument. Triton is imported on first use."""
    kernels = importlib.import_module("vllm_logits.compute.kernels.triton_kernels")
    with torch.cuda.device_of(arguments[0]):
        getattr(kernels, kernel)[grid](*arguments, **options)


def _aligned_rows(logits: torch.Tensor) -> torch.Tensor:
    """Aligns the address and the row stride to 16, since Triton would recompile for any others."""
    rows, vocab_size = logits.shape
    offset = logits.storage_offset() * logits.itemsize
    if logits.stride(1) == 1 and logits.stride(0) % 16 == offset % 16 == 0:
        return logits
    return logits.new_empty((rows, vocab_size + -vocab_size % 16))[:, :vocab_size].copy_(logits)


def _bits(array: torch.Tensor) -> torch.Tensor:
    return array.view(torch.int16) if array.dtype == torch.bfloat16 else array


@functools.lru_cache(maxsize=4096)
def _shape(vocab_size: int, top_k: int) -> _Shape:
    """Picks sizes so that `select` can hold a key per group, and one per logit of k groups."""

    def padded_count(size: int) -> int:
        return max(32, 1 << (math.ceil(vocab_size / size) - 1).bit_length())

    k = next((size for size in _TOP_K_SIZES if size >= top_k), 0) if top_k else 0
    group = min((16, 32, 64), key=lambda size: max(padded_count(size), k * size))
    if not k or max(padded_count(group), k * group) > _MOST_IN_REGISTERS:
        return _Shape(padded_count(_TILE), 256, 0, 0)
    return _Shape(padded_count(_TILE), group, padded_count(group), k)


def _check(device: torch.device, dtype: torch.dtype, vocab_size: int, top_k: int) -> None:
    """Compares every kernel with the reference, on five rows that include ties, -inf and NaN."""
    logits = 3 * torch.randn(5, vocab_size, generator=torch.Generator().manual_seed(0))
    logits[1].round_()
    logits[2, 7:] = -math.inf
    logits[3, ::1001] = math.nan
    logits, each = logits.to(dtype), torch.arange(5)
    targets = torch.tensor([0, vocab_size // 2, vocab_size - 1, 0, NO_TARGET])
    ids = torch.arange(-1, 8, dtype=torch.int32).clamp(max=vocab_size - 1)

    def run(kernels: Any, device: torch.device, **options: Any) -> dict[str, torch.Tensor]:
        def on(*arrays: torch.Tensor, counts: list[int]) -> list[Any]:
            layout = Ragged(np.array(counts), torch.tensor(offsets_of(np.array(counts))).to(device))
            return [*(array.to(device) for array in arrays), layout]

        top = [top_k, top_k, top_k, top_k, top_k // 2]
        found = kernels.reduce(*on(logits, targets, 0.7 + each / 4, counts=top), **options)
        few, pooled = [5, 0, 4, 1, 2], logits[:2].to(device, copy=True)
        groups = Groups(*(torch.tensor(x, device=device) for x in ([0, 2], [1, 5], [1, 0])))
        kernels.pool(logits.to(device), groups, pooled)
        return found._asdict() | {
            "pooled": pooled,
            "gathered": kernels.gather(*on(logits, ids, each, counts=few)),
            "sample_ids": kernels.draw(*on(logits.float().softmax(1), each, each, counts=few)),
        }

    got = run(sys.modules[__name__], device)
    for name, expected in run(reference, logits.device, precision=torch.float64).items():
        slack = 1e-5 if expected.dtype == torch.float64 else 0
        actual = got[name].cpu().to(expected.dtype)
        if not torch.allclose(actual, expected, slack, slack, equal_nan=True):
            raise ArithmeticError(f"their {name} differ from the reference's.")
