"""How much of the host's memory is left, and handing it back."""

import ctypes
from pathlib import Path

import psutil

# A container's limit, its usage and the part of that which is reclaimable: cgroup v2, then v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", ""),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        "total_",
    ),
)


def available_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """What can still be allocated. The page cache counts as free: it holds the model's files."""
    available: int = psutil.virtual_memory().available
    limit, used = _container(cgroup) or (available, 0)
    return max(0, min(available, limit - used))


def total_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """What could be allocated if nothing else were."""
    total: int = psutil.virtual_memory().total
    return min(total, (_container(cgroup) or (total, 0))[0])


def _container(cgroup: Path) -> tuple[int, int] | None:
    """Returns a container's limit, and how much of it is in use."""
    for *names, prefix in _CGROUP_FILES:
        try:
            limit, usage, stat = ((cgroup / name).read_text() for name in names)
            counts = dict(line.split() for line in stat.splitlines())
            cache = int(counts[f"{prefix}active_file"]) + int(counts[f"{prefix}inactive_file"])
            return int(limit), int(usage) - cache
        except (OSError, KeyError, ValueError):  # the other version, or a limit of "max"
            continue
    return None


def return_freed_memory() -> None:
    """glibc keeps freed buffers of up to 32 MiB for itself, unless it is told otherwise."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def may_share(array_bytes: int, buffer_bytes: int) -> bool:
    """Whether a result may stay in a larger buffer, all of which it then keeps alive."""
    return buffer_bytes <= 2 * array_bytes + (1 << 19)


def format_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.1f} {unit}".replace(".0 ", " ")
        count /= 1024
    return f"{count:,.1f} TiB"
