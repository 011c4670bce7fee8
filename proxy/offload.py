"""Work that grows with a request runs in a thread once it is large, so that other streams keep moving.

A thread cannot be stopped from outside, so long work calls `cancellation_point` often. That call ends the work if its
client has left. It also pauses for a busy event loop, which must win the GIL back after each of its system calls.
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

# The unit of cost is the time that it takes to parse one byte of JSON.
_COST_PER_TOKENIZED_CHAR = 16
_COST_PER_MESSAGE = 2048
_COST_PER_TOOL = 4096
_COST_PER_VALUE = 64
_MAX_COST_ON_THE_LOOP = 512 * 1024
"""About 3 ms. Below that, a thread costs more than it saves."""
_MAX_COST_OF_SHORT_WORK = 8 * 2**20

# Each busy thread slows the event loop, so there are few. Long work has its own, so that it cannot delay short work.
_short_work = ThreadPoolExecutor(4, "short")
_long_work = ThreadPoolExecutor(1, "long")
_TIME_SLICE_SECONDS = 0.02
"""How long a thread works before it lets the event loop catch up."""
_MAX_WAIT_SECONDS = 1.0


class _ThreadedWork:
    """One function's run in a thread."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.is_abandoned = False
        self.runs_until = 0.0
        self._loop = loop

    def run(self, work: Callable[[], T]) -> T:
        _current.set(self)
        self.runs_until = monotonic() + _TIME_SLICE_SECONDS
        return work()

    def wait_for_the_loop(self) -> None:
        loop_has_run = threading.Event()
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(loop_has_run.set)
            loop_has_run.wait(_MAX_WAIT_SECONDS)
        self.runs_until = monotonic() + _TIME_SLICE_SECONDS


_current: ContextVar[_ThreadedWork | None] = ContextVar("work", default=None)


async def offloaded(
    work: Callable[[], T],
    *,
    size: int = 0,
    chars_to_tokenize: int = 0,
    messages: int = 0,
    tools: int = 0,
    values: int = 0,
) -> T:
    """Run `work` here if it is small, and otherwise in a thread.

    The keywords estimate its size: the bytes that it reads, the characters that it tokenises, and the messages, tools
    and JSON values that it goes through.
    """
    cost = size + chars_to_tokenize * _COST_PER_TOKENIZED_CHAR
    cost += messages * _COST_PER_MESSAGE + tools * _COST_PER_TOOL + values * _COST_PER_VALUE
    if cost <= _MAX_COST_ON_THE_LOOP:
        return work()
    return await in_thread(work, _long_work if cost > _MAX_COST_OF_SHORT_WORK else _short_work)


async def in_thread(work: Callable[[], T], threads: Executor = _short_work) -> T:
    """Run `work` in a thread. The request keeps its lease until the thread is done, even if its client leaves."""
    loop = asyncio.get_running_loop()
    running = _ThreadedWork(loop)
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
        del future  # An error's traceback refers to this frame. That cycle would keep the request's body alive.


def cancellation_point() -> None:
    """In a thread, raise `CancelledError` if the client has left, or pause once the time slice is used up."""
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
