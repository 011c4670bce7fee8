"""How many threads decode on a CPU: as many as there are cores that no other process is using.

Threads meet hundreds of times in a step. If one has to share its core, the rest wait for it each time, and the step
takes many times longer than it would with a thread fewer.
"""

import math
import time
from pathlib import Path

import psutil
import torch

WINDOW = 0.2
"""Seconds over which the other processes' use is measured."""
SLACK = 0.35
"""The part of a core that others may use, as the proxy does, before it is left to them."""
QUOTA = Path("/sys/fs/cgroup/cpu.max")


class Cores:
    def __init__(self) -> None:
        self._cores = psutil.cpu_count() or 1
        self._most = min(torch.get_num_threads(), _quota())
        self.resume()

    def resume(self) -> None:
        """Call after a pause, since what others did during it no longer matters."""
        self._since, self._used = time.monotonic(), _used_by_others()

    def adjust(self) -> None:
        """Call between steps, on the thread that runs them."""
        since, used = self._since, self._used
        if time.monotonic() - since >= WINDOW:
            self.resume()
            taken = (self._used - used) / (self._since - since)
            threads = max(1, min(self._most, int(self._cores - taken + SLACK)))
            if threads != torch.get_num_threads():
                torch.set_num_threads(threads)


def _used_by_others() -> float:
    machine = psutil.cpu_times()
    return machine.user + machine.system - time.process_time()


def _quota() -> int:
    """A container sees all of the host's cores, but is throttled to its own share."""
    try:
        allowed, period = map(int, QUOTA.read_text().split())
    except (OSError, ValueError):
        return torch.get_num_threads()
    return math.ceil(allowed / period)
