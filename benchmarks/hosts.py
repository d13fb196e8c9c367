"""Runs each contestant in a process of its own, and measures one call at a time.

A contestant is one of the ways of getting logits in contestants.py. Each of its methods prepares
its input and returns the call to measure, so that the preparation is not counted.
"""

import contextlib
import gc
import multiprocessing
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch

from vllm_logits.memory import return_freed_memory


class Host:
    """A child process that holds one contestant, and has `env` added to its environment."""

    def __init__(self, contestant: Callable[[], Any], env: dict[str, str] | None = None) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, child = context.Pipe()
        self._process = context.Process(target=_serve, args=(contestant, env or {}, child))
        self._process.start()
        child.close()
        self._pipe.recv()  # The child sends a message once its contestant is ready.

    def seconds(self, method: str, *arguments: Any) -> float:
        """Returns the wall-clock time of the call that the contestant's `method` prepares."""
        self._pipe.send((_timed, method, arguments))
        return self._pipe.recv()

    def inspect(self, method: str, *arguments: Any) -> tuple[int, Any, int]:
        """Runs the call without timing it, and returns three things.

        They are the peak memory growth in bytes, a part of the result to check against
        transformers, and the number of kernel launches that ran under Triton's slow interpreter.
        """
        self._pipe.send((_inspected, method, arguments))
        return self._pipe.recv()

    def close(self) -> None:
        self._pipe.close()
        self._process.join(60)
        self._process.kill()


def _serve(make: Callable[[], Any], env: dict[str, str], pipe: Connection) -> None:
    os.environ.update(env)
    os.dup2(2, 1)  # Logs go to standard error, so that standard output has only the tables.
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
    """Does the work of `Host.inspect` in the child process.

    The memory figure is the growth in host memory of this process and its children, plus the
    growth in GPU memory of this process alone.
    """
    from triton.runtime.interpreter import GridExecutor

    contestant.settle()
    gc.collect()
    return_freed_memory()
    if on_gpu := torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    device_peak = torch.cuda.max_memory_allocated if on_gpu else lambda: 0
    before, launches, launch = device_peak(), [], GridExecutor.__call__
    GridExecutor.__call__ = lambda self, *a, **kw: launches.append(1) or launch(self, *a, **kw)
    with _host_memory() as samples:
        result = run()
    GridExecutor.__call__ = launch
    growth = max(samples) - samples[0] + device_peak() - before
    return growth, contestant.excerpt(result), len(launches)


@contextlib.contextmanager
def _host_memory() -> Iterator[list[int]]:
    """Yields a list that gets a sample of the total host memory, in bytes, every millisecond.

    Adding up each process's own peak would be wrong, because the processes peak at different
    times, and shared-memory files belong to none of them.
    """
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    files = [Path("/proc/meminfo"), *(Path(f"/proc/{each.pid}/status") for each in processes)]

    def sample() -> int:
        text = ""
        for file in files:
            with contextlib.suppress(OSError):  # The process has ended.
                text += file.read_text()
        return 1024 * sum(map(int, re.findall(r"^(?:Shmem|RssAnon):\s+(\d+)", text, re.MULTILINE)))

    def watch() -> None:
        while not done.wait(0.001):
            samples.append(sample())

    samples, done = [sample()], threading.Event()
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    yield samples
    done.set()
    watcher.join()
    samples.append(sample())
