"""Process-wide settings that must be in place before vLLM defines a kernel or starts a worker."""

import contextlib
import ctypes
import functools
import os
import sys
from typing import Any

_OMP_PAUSE_HARD = 2


@functools.cache
def prepare() -> None:
    # vLLM keeps Triton enabled without a driver only if the GPUs are hidden on purpose.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    if "triton" in sys.modules:
        _interpret_earlier_triton_functions()
    os.register_at_fork(before=_stop_openmp_threads)


def _interpret_earlier_triton_functions() -> None:
    """Interprets helpers such as `tl.max`, which an earlier import of Triton set up for a GPU."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    interpreted = functools.cache(InterpretedFunction)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return interpreted(self.fn)(*args, **kwargs)

    JITFunction.__call__ = call


def _stop_openmp_threads() -> None:
    """Stops torch's OpenMP threads before vLLM forks its engine, or the child would wait for them.

    Both processes start new threads when they next need them.
    """
    with contextlib.suppress(OSError):  # The library is not loaded, so it has no threads.
        ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_HARD)
