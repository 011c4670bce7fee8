"""How much memory this process uses, and how much it may use. All figures are in bytes."""

import os
from contextlib import suppress
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * _PAGE_BYTES


def container_memory() -> int | None:
    """The container's limit, if it has one. A container sees all the host's memory, but is killed at this limit."""
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroup v2, and v1
        with suppress(OSError, ValueError):
            limit = int((CGROUP / name).read_text())
            return limit if limit < physical_memory() else None
    return None


def resident_memory() -> int:
    """What this process uses now. Zero on a system with no /proc."""
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * _PAGE_BYTES
    return 0
