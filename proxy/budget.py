"""One budget bounds the requests in progress, in number and in bytes, across all workers.

Each request holds a lease, and adds bytes to it before it allocates them. A request that does not fit is refused.
"""

import ctypes
import logging
import os
import threading
from collections.abc import Sequence
from contextvars import ContextVar

from engine_adapter import container_memory, physical_memory, resident_memory
from proxy.errors import OverBudget
from proxy.settings import MIB, Settings

log = logging.getLogger(__name__)

IDLE_CONNECTION_BYTES = 32 * MIB
"""The most that a worker's connections may hold while they have no request in progress."""
_CACHE_BYTES = 72 * MIB
"""The most that a worker's caches of token ids, schemas and grammars hold."""
_MIN_CAPACITY_BYTES = 64 * MIB
_SHARE_FOR_ADMISSION = 0.9
"""New requests may fill this share of the budget. The rest is kept so that running replies can grow."""
_SHARE_FOR_LARGE_REQUESTS = 0.75
"""Large requests get a smaller share, so that a few of them cannot shut out many ordinary ones."""
_LARGE_REQUEST_BYTES = 8 * MIB

CURRENT_LEASE: ContextVar["Lease | None"] = ContextVar("lease", default=None)


class WorkerUsage(ctypes.Structure):
    """One process's part of the budget. Only that process writes it, so workers can share these with no lock."""

    pid: int
    requests: int
    leased: int
    baseline: int
    """The bytes that the process holds for no request: its libraries and tokenizers."""
    _fields_ = [(name, ctypes.c_int64) for name in ("pid", "requests", "leased", "baseline")]


class Budget:
    """The requests and bytes that all workers hold, and the limits on them. This process writes `usages[own]`."""

    def __init__(self, settings: Settings, usages: Sequence[WorkerUsage] = (), own: int = 0) -> None:
        self.usages = usages or [WorkerUsage()]
        self.own = self.usages[own]
        self._max_requests = settings.max_requests
        self._max_memory = settings.max_memory or _default_max_memory(settings)
        store = settings.store_max_bytes if settings.store == "memory" else 0
        self._set_aside_per_worker = store + IDLE_CONNECTION_BYTES + _CACHE_BYTES
        self._set_aside = settings.workers * self._set_aside_per_worker
        self._lock = threading.Lock()
        self._ever_leased = 0
        self.measure_baseline()

    def measure_baseline(self) -> None:
        """Measure this process's baseline. Call it again after each discovery, which may load a tokenizer."""
        # The caches and the store are set aside already, so must not count twice. Only past requests can have filled
        # them, so they hold no more than was ever leased.
        counted = self.own.leased + min(self._ever_leased, self._set_aside_per_worker)
        self.own.pid = os.getpid()
        self.own.baseline = max(self.own.baseline, resident_memory() - counted)
        if self.capacity == _MIN_CAPACITY_BYTES:
            log.warning(
                "--max-memory leaves requests only %d MiB. Raise it, or use fewer workers.", self.capacity // MIB
            )

    @property
    def requests(self) -> int:
        return sum(usage.requests for usage in self.usages)

    @property
    def leased(self) -> int:
        return sum(usage.leased for usage in self.usages)

    @property
    def capacity(self) -> int:
        """The bytes that all leases together may hold."""
        baseline = sum(usage.baseline for usage in self.usages)
        return max(self._max_memory - baseline - self._set_aside, _MIN_CAPACITY_BYTES)

    def open(self) -> "Lease":
        """Admit a request, or raise `OverBudget` if --max-requests are in progress."""
        # Counting first and checking after keeps two workers from both taking the last place.
        self.change(requests=1)
        if self.requests > self._max_requests:
            self.change(requests=-1)
            raise _overloaded(f"its limit of {self._max_requests} requests at once (--max-requests)")
        return Lease(self)

    def change(self, requests: int = 0, size: int = 0) -> None:
        """Adjust this process's counts, without checking any limit."""
        with self._lock:
            self.own.requests += requests
            self.own.leased += size
            self._ever_leased += max(size, 0)

    def take(self, more: int, total: int, is_running: bool) -> None:
        """Take `more` bytes for a request that will then hold `total`, or raise `OverBudget`."""
        if is_running:
            share = 1.0
        elif total > _LARGE_REQUEST_BYTES:
            share = _SHARE_FOR_LARGE_REQUESTS
        else:
            share = _SHARE_FOR_ADMISSION
        # Bytes that will be refused must not be counted even briefly: another worker could end a reply over them.
        if self.leased + more <= (room := self.capacity * share):
            self.change(size=more)
            # Check again, in case another worker took the same room at the same moment.
            if self.leased <= room or is_running:
                return
            self.change(size=-more)
        if total <= room or is_running:
            raise out_of_memory()
        message = f"This request needs {total // MIB} MiB of memory, and one may have {room // MIB:.0f} (--max-memory)."
        raise OverBudget(413, message, code="request_too_large")


class Lease:
    """One request's share of the budget. It is returned when the last task or thread that uses it ends."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._users = 1
        self.size = 0

    def resize(self, size: int, is_running: bool = False) -> None:
        if size > self.size:
            self._budget.take(size - self.size, size, is_running)
        else:
            self._budget.change(size=size - self.size)
        self.size = size

    def retain(self) -> None:
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self._budget.change(requests=-1, size=-self.size)


def reserve(size: int, is_running: bool = False) -> None:
    """Add bytes to the current request's lease, if there is one. Raises `OverBudget` if they do not fit.

    `is_running` is for a reply that is already being generated, which may use the whole budget.
    """
    if lease := CURRENT_LEASE.get():
        lease.resize(lease.size + size, is_running)


def _default_max_memory(settings: Settings) -> int:
    """The container's whole limit. With a bundled engine beside us, or with no limit, a quarter of the memory."""
    limit = container_memory()
    has_an_engine = any(model.upstream is None for model in settings.backends)
    return limit if limit and not has_an_engine else (limit or physical_memory()) // 4


def out_of_memory() -> OverBudget:
    return _overloaded("its limit on memory (--max-memory)")


def _overloaded(limit: str) -> OverBudget:
    return OverBudget(503, f"The server is at {limit}.", code="overloaded", retry_after="1")
