"""The kernels on a CPU, in the C++ of csrc/. They use as many threads as torch does."""

import ctypes
import functools
import importlib
import warnings
from types import ModuleType
from typing import Any

import torch

from vllm_logits.compute.kernels.layout import Groups, Ragged, Reduction
from vllm_logits.logits import dtype_name


@functools.cache
def _extension() -> ModuleType:
    return importlib.import_module("vllm_logits.compute.kernels._native")


@functools.cache
def available() -> bool:
    try:
        _extension()
    except ImportError as error:
        warnings.warn(
            f"vllm-logits is using its slower torch kernel: {error}. If Python was started in a "
            "source checkout, that hides the installed wheel; start it in another folder.",
            RuntimeWarning,
            stacklevel=3,
        )
        return False
    return True


def instruction_sets() -> list[str]:
    """Returns the instruction sets that the kernels can use on this CPU, fastest first."""
    return _extension().isas() if available() else []


def reduce(
    logits: torch.Tensor,
    target_ids: torch.Tensor,
    temperatures: torch.Tensor,
    top: Ragged,
    instruction_set: str | None = None,
) -> Reduction:
    result = Reduction.empty(logits, top)
    _extension().reduce(
        *_rows(logits),
        *map(_numpy, (target_ids.contiguous(), temperatures, top.offsets, *result)),
        isa=instruction_set or instruction_sets()[0],
        threads=torch.get_num_threads(),
    )
    return result


def gather(
    logits: torch.Tensor,
    ids: torch.Tensor,
    id_starts: torch.Tensor,
    layout: Ragged,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    gathered = logits.new_empty(layout.total) if out is None else out
    arrays = map(_numpy, (ids, id_starts, layout.offsets, gathered))
    _extension().gather(*_rows(logits), *arrays, torch.get_num_threads())
    return gathered


def draw(
    masses: torch.Tensor, seeds: torch.Tensor, positions: torch.Tensor, layout: Ragged
) -> torch.Tensor:
    ids = masses.new_empty(layout.total, dtype=torch.int32)
    arrays = map(_numpy, (masses, seeds, positions, layout.offsets, ids))
    _extension().draw(*arrays, torch.get_num_threads())
    return ids


def pool(logits: torch.Tensor, groups: Groups, pooled: torch.Tensor) -> None:
    arrays = map(_numpy, (*groups, pooled.view(-1)))
    _extension().pool(*_rows(logits), *arrays, torch.get_num_threads())


def multiply(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
) -> torch.Tensor:
    """Computes `linear(hidden, weight, bias)` into the contiguous `out`, with C++ or torch."""
    tiled = hidden.is_cpu and hidden.dtype == torch.float32 and weight.is_contiguous()
    if tiled and available() and (mkl := _mkl()):
        arrays = (x if x is None else x.detach().numpy() for x in (hidden, weight, bias, out))
        _extension().multiply(*arrays, *mkl, torch.get_num_threads())
    elif bias is None:
        torch.mm(hidden, weight.T, out=out)
    else:
        torch.addmm(bias, hidden, weight.T, out=out)
    return out


@functools.cache
def _mkl() -> list[int | None]:
    """Returns the addresses of two functions of the MKL that torch has loaded, or an empty list."""
    library = ctypes.CDLL(torch._C.__file__)
    found = [getattr(library, name, None) for name in ("sgemm_", "MKL_Set_Num_Threads_Local")]
    return [ctypes.cast(each, ctypes.c_void_p).value for each in found if each and all(found)]


def _rows(logits: torch.Tensor) -> tuple[Any, Any]:
    """Returns the logits and their dtype. C++ takes any stride between rows, but not within one."""
    if logits.stride(1) != 1:
        logits = logits.clone(memory_format=torch.contiguous_format)
    return _numpy(logits), _extension().DType[dtype_name(logits.dtype)]


def _numpy(array: torch.Tensor) -> Any:
    """Returns a numpy view. numpy has no bfloat16, so 16-bit floats are viewed as int16."""
    return (array.view(torch.int16) if array.itemsize == 2 else array).numpy()
