"""Several processes behind one port. A parent owns the port and the bundled engines, and keeps the workers running.

A worker drains on SIGTERM, and stops at once when its pipe closes, so even a killed parent leaves nothing behind.
"""

import asyncio
import gc
import logging
import multiprocessing
import signal
import socket
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import uvloop

from proxy.budget import Budget, WorkerUsage
from proxy.errors import ApiError
from proxy.server import logs, metrics
from proxy.server.lifecycle import (
    BundledEngines,
    all_of,
    announce,
    announce_shutdown,
    listening,
    running_app,
    tune_process,
)
from proxy.settings import Settings

log = logging.getLogger(__name__)

_RESTART_DELAY_SECONDS = 1.0
_KILL_AFTER_SECONDS = 5.0
_processes = multiprocessing.get_context("spawn")


@dataclass(frozen=True)
class _SharedState:
    """What the workers have in common."""

    settings: Settings
    listener: socket.socket
    engine_sockets: Mapping[str | None, str]
    usages: Sequence[WorkerUsage]
    metrics_folder: str


@asynccontextmanager
async def serving_with_workers(settings: Settings) -> AsyncIterator[str]:
    """The same as `lifecycle.serving`, but with `settings.workers` processes that answer."""
    usages: Any = _processes.RawArray(WorkerUsage, settings.workers + 1)  # The last is the parent's.
    budget = Budget(settings, usages, own=settings.workers)
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listening(settings))
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tokensieve-"))
        engines = await stack.enter_async_context(BundledEngines(settings))
        shared = _SharedState(settings, listener, engines.sockets, usages, folder)
        workers = [_WorkerProcess(shared, index) for index in range(settings.workers)]
        stack.push_async_callback(lambda: all_of(*(worker.stop() for worker in workers)))
        await all_of(engines.start(), *(worker.start() for worker in workers))
        yield announce(settings, listener)
        announce_shutdown(budget.requests)
        await all_of(*(worker.drain() for worker in workers))


class _WorkerProcess:
    """The parent's handle on one worker."""

    def __init__(self, shared: _SharedState, index: int) -> None:
        self._shared, self._index = shared, index
        self._watch: asyncio.Task[None] | None = None
        self._spawn()

    async def start(self) -> None:
        """Wait until the worker serves. From then on, restart it whenever it exits."""
        await _readable(self._pipe.fileno())
        try:
            problem = self._pipe.recv()  # A worker sends None once it serves, or else its error's message.
        except (EOFError, ConnectionError):
            problem = "A worker ended while it started."
        if problem:
            raise ApiError(500, problem)
        self._watch = asyncio.create_task(self._keep_running())

    async def drain(self) -> None:
        await self._stop_watching()
        self._process.terminate()
        await _readable(self._process.sentinel)

    async def stop(self) -> None:
        await self._stop_watching()
        self._pipe.close()
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(_readable(self._process.sentinel), _KILL_AFTER_SECONDS)
        finally:
            self._process.kill()
            self._process.join()

    def _spawn(self) -> None:
        self._pipe, theirs = _processes.Pipe()
        self._process = _processes.Process(target=_run_worker, args=(self._shared, self._index, theirs))
        self._process.start()
        theirs.close()

    async def _keep_running(self) -> None:
        while True:
            await _readable(self._process.sentinel)
            self._process.join()
            self._pipe.close()
            usage = self._shared.usages[self._index]
            usage.requests = usage.leased = 0
            log.error("Worker %d exited with status %s. Starting it again.", self._index, self._process.exitcode)
            await asyncio.sleep(_RESTART_DELAY_SECONDS)
            self._spawn()

    async def _stop_watching(self) -> None:
        if self._watch:
            self._watch.cancel()
            await asyncio.wait([self._watch])


def _run_worker(shared: _SharedState, index: int, parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and the parent counts the signals.
    logs.configure(shared.settings.log_level)
    metrics.share_between_workers(shared.metrics_folder, index)
    tune_process()
    try:
        uvloop.run(_work(shared, index, parent))
    except (ApiError, OSError) as error:
        with suppress(OSError):
            parent.send(str(error))
        raise SystemExit(1) from None


async def _work(shared: _SharedState, index: int, parent: Connection) -> None:
    settings = shared.settings
    main = asyncio.current_task()
    assert main is not None
    terminated = asyncio.Event()
    if settings.capture:
        share = settings.capture_max_bytes // settings.workers
        settings = settings.model_copy(update={"capture": settings.capture / str(index), "capture_max_bytes": share})
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    orphaned = asyncio.create_task(_readable(parent.fileno()))
    orphaned.add_done_callback(lambda _: main.cancel())
    budget = Budget(settings, shared.usages, index)
    running = running_app(settings, shared.listener, shared.engine_sockets, budget, on_discovery=gc.freeze)
    with suppress(asyncio.CancelledError):
        async with running as (app, backends_open):
            await backends_open
            parent.send(None)
            await terminated.wait()
            await app.drain()


async def _readable(descriptor: int) -> None:
    """Wait for a pipe to have data or close, or for a process's sentinel to show that it has exited."""
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, event.set)
    try:
        await event.wait()
    finally:
        loop.remove_reader(descriptor)
