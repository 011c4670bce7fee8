"""How much memory the KV cache may take, once the weights are loaded."""

import sys

import psutil
import torch

from engine_adapter.machine import container_memory, resident_memory

GPU_WORKSPACE = 2 << 30
"""Left free for activations, graphs and sampling, besides a tenth of the free memory."""


def cache_budget(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(device)
        return max(free // 2, free * 9 // 10 - GPU_WORKSPACE)
    # The rest of the machine needs memory too. Pages are not touched until they are used.
    in_container = max((container_memory() or sys.maxsize) - resident_memory(), 0)
    return min(int(psutil.virtual_memory().available), in_container) // 3
