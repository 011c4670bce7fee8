"""One budget bounds the requests in progress, in number and in bytes, across all workers.

Each request holds a lease, and says how many bytes it needs before it takes them. Past the budget it is refused.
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
"""What connections with no request in progress may hold in each worker."""
_CACHE_BYTES = 72 * MIB
"""Of token ids, schemas and grammars, in each worker."""
_LEAST_CAPACITY = 64 * MIB
_SHARE_FOR_ADMISSION = 0.9
"""The rest is kept for replies that are under way to grow into."""
_SHARE_FOR_LARGE_REQUESTS, _LARGE = 0.75, 8 * MIB
"""A few large requests must leave room for many ordinary ones."""

CURRENT_LEASE: ContextVar["Lease | None"] = ContextVar("lease", default=None)


class WorkerUsage(ctypes.Structure):
    """One process's part. Only that process writes it, so workers can share an array of these with no lock."""

    pid: int
    requests: int
    leased: int
    resting: int
    _fields_ = [(name, ctypes.c_int64) for name in ("pid", "requests", "leased", "resting")]


class Budget:
    def __init__(self, settings: Settings, usages: Sequence[WorkerUsage] = (), own: int = 0) -> None:
        self.usages = usages or [WorkerUsage()]
        self.own = self.usages[own]
        self._max_requests, self._max_memory = settings.max_requests, settings.max_memory or _default(settings)
        store = settings.store_max_bytes if settings.store == "memory" else 0
        self._own_set_aside = store + IDLE_CONNECTION_BYTES + _CACHE_BYTES
        self._set_aside = settings.workers * self._own_set_aside
        self._lock, self._ever_leased = threading.Lock(), 0
        self.measure()

    def measure(self) -> None:
        """Note what the process holds for no request: its libraries and tokenizers."""
        # Past requests may have filled the caches and the store, which are set aside already.
        others = self.own.leased + min(self._ever_leased, self._own_set_aside)
        self.own.pid, self.own.resting = os.getpid(), max(self.own.resting, resident_memory() - others)
        if self.capacity == _LEAST_CAPACITY:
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
        resting = sum(usage.resting for usage in self.usages)
        return max(self._max_memory - resting - self._set_aside, _LEAST_CAPACITY)

    def open(self) -> "Lease":
        # Counting first and checking after keeps two workers from both taking the last place.
        self.change(requests=1)
        if self.requests > self._max_requests:
            self.change(requests=-1)
            raise _overloaded(f"its limit of {self._max_requests} requests at once (--max-requests)")
        return Lease(self)

    def change(self, requests: int = 0, size: int = 0) -> None:
        with self._lock:
            self.own.requests += requests
            self.own.leased += size
            self._ever_leased += max(size, 0)

    def take(self, more: int, total: int, is_running: bool) -> None:
        """`more` bytes, for a request that then holds `total`."""
        share = 1 if is_running else _SHARE_FOR_LARGE_REQUESTS if total > _LARGE else _SHARE_FOR_ADMISSION
        # Bytes that will be refused must not be counted even briefly: another worker could end a reply over them.
        if self.leased + more <= (most := self.capacity * share):
            self.change(size=more)
            if self.leased <= most or is_running:
                return
            self.change(size=-more)
        if total <= most or is_running:
            raise out_of_memory()
        message = f"This request needs {total // MIB} MiB of memory, and one may have {most // MIB:.0f} (--max-memory)."
        raise OverBudget(413, message, code="request_too_large")


class Lease:
    """One request's place and bytes. They return to the budget when the last task or thread that uses them ends."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._users = budget, 1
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
    """Add to the current request's lease, if this is a request's work. Raises `OverBudget` past the budget."""
    if lease := CURRENT_LEASE.get():
        lease.resize(lease.size + size, is_running)


def _default(settings: Settings) -> int:
    """All of a container that we have to ourselves, and otherwise a quarter of what there is."""
    limit = container_memory()
    has_an_engine = any(model.upstream is None for model in settings.backends)
    return limit if limit and not has_an_engine else (limit or physical_memory()) // 4


def out_of_memory() -> OverBudget:
    return _overloaded("its limit on memory (--max-memory)")


def _overloaded(limit: str) -> OverBudget:
    return OverBudget(503, f"The server is at {limit}.", code="overloaded", retry_after="1")
