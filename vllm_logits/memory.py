"""Measures the host's memory, within a container's limit, and releases freed memory."""

import ctypes
from pathlib import Path

import psutil

# These describe cgroup v2 and v1. Each has the folder of the files `memory.*`, the suffixes of the
# files of the limit and the usage, and the prefix of the keys in `memory.stat`.
_CGROUPS = (("", "max", "current", ""), ("memory", "limit_in_bytes", "usage_in_bytes", "total_"))


def available_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Returns what can still be allocated. The page cache is reclaimable, so it counts as free."""
    available: int = psutil.virtual_memory().available
    limit, used = _container(cgroup) or (available, 0)
    return max(0, min(available, limit - used))


def total_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Returns what could be allocated if no memory were in use."""
    total: int = psutil.virtual_memory().total
    return min(total, (_container(cgroup) or (total, 0))[0])


def _container(cgroup: Path) -> tuple[int, int] | None:
    """Returns a container's limit, and how much of it is in use."""
    for folder, *suffixes, prefix in _CGROUPS:
        try:
            paths = (cgroup / folder / f"memory.{suffix}" for suffix in (*suffixes, "stat"))
            limit, usage, stat = map(Path.read_text, paths)
            counts = dict(line.split() for line in stat.splitlines())
            cache = int(counts[f"{prefix}active_file"]) + int(counts[f"{prefix}inactive_file"])
            return int(limit), int(usage) - cache
        except (OSError, KeyError, ValueError):  # It is the other cgroup version, or has no limit.
            continue
    return None


def return_freed_memory() -> None:
    """Releases freed memory to the system. glibc otherwise keeps buffers of up to 32 MiB."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def may_share(array_bytes: int, buffer_bytes: int) -> bool:
    """Returns whether an array is large enough to justify keeping its whole buffer alive."""
    return buffer_bytes <= 2 * array_bytes + (1 << 19)


def format_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.1f} {unit}".replace(".0 ", " ")
        count /= 1024
    return f"{count:,.1f} TiB"
