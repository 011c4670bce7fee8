"""How many threads decode on a CPU: as many as there are cores that no other process is using.

Threads wait for each other hundreds of times in a step. If one has to share its core, the rest wait for it each time,
and the step takes many times longer than it would with one thread fewer.
"""

import math
import time
from pathlib import Path

import psutil
import torch

MEASURE_SECONDS = 0.2
"""The other processes' use of the CPU is measured over this long."""
IGNORED_CORE_SHARE = 0.35
"""Other processes, such as the proxy, may use this much of a core before the engine leaves that core to them."""
CPU_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")


class ThreadGovernor:
    """Sets torch's thread count to the number of cores that other processes leave free."""

    def __init__(self) -> None:
        self._cores = psutil.cpu_count() or 1
        self._max_threads = min(torch.get_num_threads(), _quota())
        self.restart_measurement()

    def restart_measurement(self) -> None:
        """Call this after the engine was idle, since what others did meanwhile no longer matters."""
        self._since, self._used = time.monotonic(), _used_by_others()

    def adjust(self) -> None:
        """Call between steps, on the thread that runs them."""
        since, used = self._since, self._used
        if time.monotonic() - since >= MEASURE_SECONDS:
            self.restart_measurement()
            busy_cores = (self._used - used) / (self._since - since)
            threads = max(1, min(self._max_threads, int(self._cores - busy_cores + IGNORED_CORE_SHARE)))
            if threads != torch.get_num_threads():
                torch.set_num_threads(threads)


def _used_by_others() -> float:
    """The CPU seconds that all other processes have used since the machine started."""
    machine = psutil.cpu_times()
    return machine.user + machine.system - time.process_time()


def _quota() -> int:
    """The cores that this container may use. It sees all of the host's, but is throttled to its own share."""
    try:
        allowed, period = map(int, CPU_QUOTA_FILE.read_text().split())
    except (OSError, ValueError):
        return torch.get_num_threads()
    return math.ceil(allowed / period)
