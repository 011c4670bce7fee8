"""How much memory the KV cache may take, once the weights are loaded."""

import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

CGROUP = Path("/sys/fs/cgroup")
GPU_WORKSPACE = 2 << 30
"""Left free for activations, graphs and sampling, besides a tenth of the free memory."""


def cache_budget(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(device)
        return max(free // 2, free * 9 // 10 - GPU_WORKSPACE)
    # The rest of the machine needs memory too. Pages are not touched until they are used.
    return min(int(psutil.virtual_memory().available), _container_room()) // 3


def _container_room() -> int:
    """A container sees the host's free memory, but is killed at its own limit."""
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroup v2, and v1
        with suppress(OSError, ValueError):
            return max(int((CGROUP / name).read_text()) - int(psutil.Process().memory_info().rss), 0)
    return sys.maxsize
