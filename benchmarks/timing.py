"""Times several cases in alternation, so that the machine's noise affects them all equally."""

import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch


def medians(cases: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Returns each case's median time in seconds over `rounds` rounds, after a warm-up round."""
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds + 1):
        for name, case in cases.items():
            began = time.perf_counter()
            case()
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def machine() -> str:
    """Returns a line that describes the hardware and torch, to print above the results."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    cpu = next(names, platform.machine())
    gpu = f"{torch.cuda.get_device_name()}, " if torch.cuda.device_count() else ""
    return f"{gpu}{cpu}, {torch.get_num_threads()} threads, torch {torch.__version__}"
