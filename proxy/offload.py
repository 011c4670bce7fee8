"""Work that grows with a request runs in a thread once it is large, so that other streams keep moving.

A thread cannot be stopped from outside, so long work calls `cancellation_point`, which ends it if its client has left.
That also makes the thread wait for a busy event loop, which needs the GIL back after each of its system calls.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from time import monotonic
from typing import Any, TypeVar

from engine_adapter import Json, loads_exactly
from proxy.budget import CURRENT_LEASE

T = TypeVar("T")

# Costs are in bytes of JSON that could be parsed in the same time. Below about 3 ms, a thread costs more than it saves.
_TOO_MUCH_FOR_THE_LOOP, _LONG = 512 * 1024, 8 * 2**20
_TOKENISING_A_CHARACTER, _A_MESSAGE, _A_TOOL, _A_VALUE = 16, 2048, 4096, 64

# Each busy thread slows the event loop, so there are few. Long work has its own, so that short work never waits for it.
_short_work, _long_work = ThreadPoolExecutor(4, "short"), ThreadPoolExecutor(1, "long")
_SECONDS_A_TURN, _LONGEST_WAIT = 0.02, 1.0


class _Work:
    """One function's run in a thread."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.is_abandoned, self.runs_until = False, 0.0
        self._loop = loop

    def run(self, work: Callable[[], T]) -> T:
        _current.set(self)
        self.runs_until = monotonic() + _SECONDS_A_TURN
        return work()

    def wait_for_the_loop(self) -> None:
        has_turned = threading.Event()
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(has_turned.set)
            has_turned.wait(_LONGEST_WAIT)
        self.runs_until = monotonic() + _SECONDS_A_TURN


_current: ContextVar[_Work | None] = ContextVar("work", default=None)


async def offloaded(
    work: Callable[[], T], *, size: int = 0, tokenised: int = 0, messages: int = 0, tools: int = 0, values: int = 0
) -> T:
    """The work reads `size` bytes, tokenises so many characters, and goes through so many of the others."""
    cost = size + tokenised * _TOKENISING_A_CHARACTER + messages * _A_MESSAGE + tools * _A_TOOL + values * _A_VALUE
    if cost <= _TOO_MUCH_FOR_THE_LOOP:
        return work()
    return await in_thread(work, _long_work if cost > _LONG else _short_work)


async def in_thread(work: Callable[[], T], threads: Executor = _short_work) -> T:
    """The request keeps its lease until the thread is done, even if its client leaves sooner."""
    loop = asyncio.get_running_loop()
    running = _Work(loop)
    future = threads.submit(copy_context().run, running.run, work)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        running.is_abandoned = True
        if lease := CURRENT_LEASE.get():
            lease.retain()

            def release(_: object) -> None:
                with suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(lease.release)

            future.add_done_callback(release)
        raise
    finally:
        del future  # An error refers to this frame, and the cycle would keep the body alive.


def cancellation_point() -> None:
    if work := _current.get():
        if work.is_abandoned:
            raise asyncio.CancelledError
        if monotonic() > work.runs_until:
            work.wait_for_the_loop()


def loads_cancellably(data: bytes) -> Any:
    """Parse JSON of any size. After each object, the thread may stop or let the event loop run."""
    return loads_exactly(data, _after_an_object)


def _after_an_object(fields: Json) -> Json:
    cancellation_point()
    return fields
