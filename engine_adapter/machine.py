"""How much memory this process has, and how much it may have."""

import os
from contextlib import suppress
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
_PAGE = os.sysconf("SC_PAGE_SIZE")


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * _PAGE


def container_memory() -> int | None:
    """A container sees the host's memory, but is killed at its own limit."""
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroup v2, and v1
        with suppress(OSError, ValueError):
            limit = int((CGROUP / name).read_text())
            return limit if limit < physical_memory() else None
    return None


def resident_memory() -> int:
    """Zero on a system with no /proc."""
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * _PAGE
    return 0
