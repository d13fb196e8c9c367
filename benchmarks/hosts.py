"""Runs each contestant in a process of its own, and measures one call at a time."""

import contextlib
import gc
import multiprocessing
import os
import re
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch

from vllm_logits.memory import return_freed_memory


class Host:
    def __init__(self, contestant: Callable[[], Any], env: dict[str, str] | None = None) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(contestant, env or {}, theirs))
        self._process.start()
        theirs.close()
        self._pipe.recv()

    def seconds(self, method: str, *arguments: Any) -> float:
        self._pipe.send((_timed, method, arguments))
        return self._pipe.recv()

    def inspect(self, method: str, *arguments: Any) -> tuple[int, Any, int]:
        """The peak memory, the contestant's excerpt of its result, and the interpreted kernels."""
        self._pipe.send((_inspected, method, arguments))
        return self._pipe.recv()

    def close(self) -> None:
        self._pipe.close()
        self._process.join(60)
        self._process.kill()


def _serve(make: Callable[[], Any], env: dict[str, str], pipe: Connection) -> None:
    os.environ.update(env)
    os.dup2(2, 1)  # standard output is for the tables
    with contextlib.closing(make()) as contestant, contextlib.suppress(EOFError):
        pipe.send(None)
        while True:
            measure, method, arguments = pipe.recv()
            pipe.send(measure(contestant, getattr(contestant, method)(*arguments)))


def _timed(contestant: Any, run: Callable[[], Any]) -> float:
    began = time.perf_counter()
    result = run()
    seconds = time.perf_counter() - began
    del result
    return seconds


def _inspected(contestant: Any, run: Callable[[], Any]) -> tuple[int, Any, int]:
    """Memory is the growth of this process and its children, and of this one's GPU memory."""
    from triton.runtime.interpreter import GridExecutor

    contestant.settle()
    gc.collect()
    return_freed_memory()
    pids = [os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))]
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    if on_gpu := torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()

    def peak() -> int:
        statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
        host = 1024 * sum(map(int, re.findall(r"VmHWM:\s+(\d+)", statuses)))
        return host + (torch.cuda.max_memory_allocated() if on_gpu else 0)

    before, launches, launch = peak(), [], GridExecutor.__call__
    GridExecutor.__call__ = lambda self, *a, **kw: launches.append(1) or launch(self, *a, **kw)
    result = run()
    GridExecutor.__call__ = launch
    return peak() - before, contestant.excerpt(result), len(launches)
