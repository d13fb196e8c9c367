"""The reduction on a GPU, by Triton kernels that must first agree with the reference there."""

import contextlib
import math
import warnings
from typing import NamedTuple

import torch

from vllm_logits.kernels import reference
from vllm_logits.logits import NO_TARGET, Logits

_TILE = 4096
_MOST_IN_REGISTERS = 1 << 14
# Each is compiled when it is first needed. Past the last, torch finds the top k.
_TOP_K_SIZES = (32, 128, 512, 1024)
_KEY_BITS = {torch.float32: 32, torch.float16: 19, torch.bfloat16: 16}


class _Shape(NamedTuple):
    """What the kernels are compiled for. `k` is 0 if they leave out the top k."""

    tiles: int
    group: int
    groups: int
    k: int


_verdicts: dict[tuple[torch.device, torch.dtype, _Shape], bool] = {}


def trusted(device: torch.device, dtype: torch.dtype, vocab_size: int, top_k: int) -> bool:
    """The first call for a shape compiles it, and waits for the device to check a few rows."""
    if not all(_verdicts.values()):
        return False
    if (key := (device, dtype, _shape(vocab_size, top_k))) not in _verdicts:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False
        try:
            _check(device, dtype, vocab_size, top_k)
            _verdicts[key] = True
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a mismatch, no Triton, or a GPU that it cannot compile for
            _verdicts[key] = False
            warnings.warn(
                f"vllm-logits is using its slower torch kernel, since its Triton kernels failed "
                f"their check on {device}. {type(error).__name__}: {error}",
                RuntimeWarning,
                stacklevel=3,
            )
    return _verdicts[key]


def reduce(
    logits: torch.Tensor, target_ids: torch.Tensor, top_k: int, temperature: float
) -> Logits:
    """See `kernels.reduce`. Under Triton's interpreter it takes CPU tensors."""
    rows, vocab_size = logits.shape
    if logits.stride(1) != 1:
        logits = logits.clone(memory_format=torch.contiguous_format)
    shape = _shape(vocab_size, top_k)
    result = Logits(
        vocab_size=vocab_size,
        temperature=temperature,
        top_ids=logits.new_empty((rows, top_k), dtype=torch.int32) if top_k else None,
        top_logits=logits.new_empty((rows, top_k)) if top_k else None,
        target_ids=target_ids.contiguous(),
        target_logits=logits.new_empty(rows, dtype=torch.float32),
        target_ranks=logits.new_empty(rows, dtype=torch.int32),
        logsumexp=logits.new_empty(rows, dtype=torch.float32),
        entropy=logits.new_empty(rows, dtype=torch.float32),
    )
    if rows:
        with torch.cuda.device(logits.device) if logits.is_cuda else contextlib.nullcontext():
            _launch(logits, top_k, shape, result)
    if top_k and not shape.k:
        ids = reference.top_ids(logits, top_k)
        result.top_ids, result.top_logits = ids.int(), logits.gather(1, ids)
    return result


def _launch(logits: torch.Tensor, top_k: int, shape: _Shape, into: Logits) -> None:
    from vllm_logits.kernels.triton_kernels import finish, select, sweep

    rows, vocab_size = logits.shape
    tiles, source = math.ceil(vocab_size / _TILE), (_bits(logits), logits.stride(0))
    sums = logits.new_empty((rows, tiles, 4), dtype=torch.float32)
    groups = tiles * _TILE // shape.group if shape.k else 1
    keys = logits.new_empty((rows, groups), dtype=torch.int32)
    scale = math.log2(math.e) / into.temperature
    sweep[(rows * tiles,)](
        *source, vocab_size, into.target_ids, scale, sums, keys, _TILE, shape.group, shape.k > 0
    )
    statistics = (into.target_logits, into.target_ranks, into.logsumexp, into.entropy)
    finish[(rows,)](
        *source,
        tiles,
        into.target_ids,
        into.temperature,
        sums,
        *statistics,
        shape.tiles,
        num_warps=1,
    )
    if shape.k and into.top_logits is not None:
        outputs = (keys.new_empty((rows, 2, shape.k)), into.top_ids, _bits(into.top_logits))
        sizes = (shape.group, shape.groups, shape.k, _KEY_BITS[logits.dtype])
        warps = min(16, max(4, shape.groups // 1024, shape.k * shape.group // 512))
        select[(rows,)](*source, vocab_size, keys, groups, top_k, *outputs, *sizes, num_warps=warps)


def _bits(array: torch.Tensor) -> torch.Tensor:
    return array.view(torch.int16) if array.dtype == torch.bfloat16 else array


def _shape(vocab_size: int, top_k: int) -> _Shape:
    """`select` holds a key for each group, and then one for each logit of the best k groups."""

    def holding(size: int) -> int:
        return max(32, 1 << (math.ceil(vocab_size / size) - 1).bit_length())

    k = next((size for size in _TOP_K_SIZES if size >= top_k), 0) if top_k else 0
    group = min((16, 32, 64), key=lambda size: max(holding(size), k * size))
    if not k or max(holding(group), k * group) > _MOST_IN_REGISTERS:
        return _Shape(holding(_TILE), 256, 0, 0)
    return _Shape(holding(_TILE), group, holding(group), k)


def _check(device: torch.device, dtype: torch.dtype, vocab_size: int, top_k: int) -> None:
    logits = 3 * torch.randn(5, vocab_size, generator=torch.Generator().manual_seed(0))
    logits[1].round_()
    logits[2, 7:] = -math.inf
    logits[3, ::1001] = math.nan
    targets = torch.tensor([0, vocab_size // 2, vocab_size - 1, 0, NO_TARGET])
    got = reduce((logits := logits.to(dtype)).to(device), targets.to(device), top_k, 0.7)
    want = reference.reduce(logits, targets, top_k, 0.7, torch.float64)
    for name, expected in want.arrays().items():
        slack = 1e-5 if expected.dtype == torch.float64 else 0
        actual = got.arrays()[name].cpu().to(expected.dtype)
        if not torch.allclose(actual, expected, slack, slack, equal_nan=True):
            raise ArithmeticError(f"their {name} differ from the reference's.")
