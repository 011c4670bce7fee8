"""How much memory the KV cache may take once the weights are loaded, and how it is divided."""

import sys
from bisect import bisect_right
from collections.abc import Callable

import psutil
import torch

from engine_adapter.machine import container_memory, resident_memory

GPU_WORKSPACE_BYTES = 2 << 30
"""This much is left free for activations, graphs and sampling, besides a tenth of the free memory."""


def cache_memory(device: torch.device) -> int:
    """The bytes that the cache may take on this device."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(device)
        return max(free // 2, free * 9 // 10 - GPU_WORKSPACE_BYTES)
    # The rest of the machine needs memory too. Pages are not touched until they are used.
    in_container = max((container_memory() or sys.maxsize) - resident_memory(), 0)
    return min(int(psutil.virtual_memory().available), in_container) // 3


def divide_budget(budget: int, size: Callable[[int, int], int], pages: int, streams: int) -> tuple[int, int]:
    """The most pages and streams that fit in `budget`, up to those given. `size` gives the bytes for a number of each.

    A stream is one sequence's window pages and recurrent states. Streams get up to half of the memory, and then
    whatever the pages leave. There is always at least one.
    """
    first = _max_count(streams, lambda count: size(pages, count) - size(pages, 0), budget // 2) or 1
    fitting = _max_count(pages, lambda count: size(count, first), budget)
    return fitting, _max_count(streams, lambda count: size(fitting, count), budget) or 1


def _max_count(limit: int, size: Callable[[int], int], budget: int) -> int:
    """The largest count up to `limit` whose size is within `budget`."""
    return bisect_right(range(1, limit + 1), budget, key=size)
