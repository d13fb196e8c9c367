"""Measures the CPU time that a call takes in the client, the API server and the engine."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import psutil


@dataclass
class Case:
    """One way to get scores, and the CPU time that it took in each round.

    Attributes:
        front_end: The id of the process that started the engine: an API server, or this one.
        check: Raises unless the result of `run` agrees with transformers.
    """

    front_end: int
    run: Callable[[], Any]
    check: Callable[[Any], None]
    _rounds: list[np.ndarray] = field(default_factory=list)

    def measure(self) -> None:
        children = [child.pid for child in psutil.Process(self.front_end).children()]

        def others() -> np.ndarray:
            return np.array([_cpu_seconds(self.front_end), sum(map(_cpu_seconds, children))])

        before, began = others(), time.process_time()
        result = self.run()
        client = time.process_time() - began
        time.sleep(0.05)  # The work to free the request and its reply should count too.
        self._rounds.append(np.append(client, others() - before))
        self.check(result)

    def seconds(self, *processes: str) -> np.ndarray:
        """Returns the sum over "client", "server" or "engine" in each round but the first."""
        columns = [("client", "server", "engine").index(name) for name in processes]
        return np.array(self._rounds[1:])[:, columns].sum(axis=1)


def measure(cases: list[Case], rounds: int) -> None:
    """Runs a warm-up round and `rounds` more. Every other round takes the cases in reverse."""
    for number in range(rounds + 1):
        for case in cases[:: -1 if number % 2 else 1]:
            case.measure()


def with_quartiles(values: np.ndarray, form: str = ".3g") -> str:
    low, median, high = (format(x, form) for x in np.percentile(values, [25, 50, 75]))
    return f"{median} ({low} to {high})"


def _cpu_seconds(pid: int) -> float:
    return time.clock_gettime((~pid << 3) | 2)  # This is how Linux numbers a process's CPU clock.
