"""Start-up and shutdown. The port is taken before anything slow begins, and the engines outlive every stream."""

import asyncio
import ctypes
import gc
import logging
import resource
import signal
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager, suppress
from ipaddress import ip_address

from aiohttp import web
from yarl import URL

from engine_adapter import EngineOptions, Supervisor, listen
from proxy import tracing
from proxy.budget import Budget
from proxy.server.app import ProxyApp
from proxy.server.connections import Connections
from proxy.settings import Settings

log = logging.getLogger(__name__)

_ONLY_FOR_THE_BUNDLED_ENGINE = EngineOptions.model_fields.keys() - {"model", "context_length", "trust_remote_code"}
_LAST_WRITE_SECONDS = 1.0
"""How long a stream that was cut off has to send its error event."""
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8  # from glibc's malloc.h


@asynccontextmanager
async def serving(settings: Settings, on_discovery: Callable[[], None] = lambda: None) -> AsyncIterator[str]:
    """Run the whole proxy, and give its URL. Leaving normally drains it; leaving by an exception cuts it off."""
    budget = Budget(settings)
    with listening(settings) as listener:
        async with (
            BundledEngines(settings) as engines,
            running_app(settings, listener, engines.sockets, budget, on_discovery) as (app, backends_open),
        ):
            await all_of(engines.start(), backends_open)
            yield announce(settings, listener)
            announce_shutdown(budget.requests)
            await app.drain()


@contextmanager
def listening(settings: Settings) -> Iterator[socket.socket]:
    with listen(settings.host, settings.port) as listener:
        if sys.platform == "linux":
            # Connections inherit this option. The kernel then resets any whose client reads nothing for that long.
            milliseconds = min(int(settings.client_timeout * 1000), 2**31 - 1)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        yield listener


class BundledEngines:
    """The bundled engines, one for each model that has no upstream."""

    def __init__(self, settings: Settings) -> None:
        self._supervisors = {each.name: Supervisor(each) for each in settings.backends if not each.upstream}
        self.sockets = {name: supervisor.socket for name, supervisor in self._supervisors.items()}

    async def start(self) -> None:
        """They start one after another, since each sizes its cache from the memory that is left."""
        for supervisor in self._supervisors.values():
            await supervisor.start()

    async def __aenter__(self) -> "BundledEngines":
        return self

    async def __aexit__(self, *_: object) -> None:
        for supervisor in self._supervisors.values():
            await supervisor.stop()


@asynccontextmanager
async def running_app(
    settings: Settings,
    listener: socket.socket,
    engine_sockets: Mapping[str | None, str],
    budget: Budget,
    on_discovery: Callable[[], None],
) -> AsyncIterator[tuple[ProxyApp, Awaitable[None]]]:
    """Answer requests on the listener.

    Gives the app, and an awaitable that ends once its backends have loaded their files and reached their engines.
    """
    async with AsyncExitStack() as stack:
        stack.enter_context(tracing.exporting())
        app = ProxyApp(settings, engine_sockets, budget)
        stack.push_async_callback(app.close)
        # Cancelling the handler of a client that has left is what cancels its generation.
        runner = web.AppRunner(
            app.aiohttp_application(), handler_cancellation=True, shutdown_timeout=_LAST_WRITE_SECONDS
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        stack.callback(app.admission.cut_off)
        assert runner.server
        connections = Connections(listener, runner.server, settings.idle_timeout)
        connections.start()
        stack.callback(connections.stop)
        for backend in app.backends:
            discovery = asyncio.create_task(backend.discover())
            discovery.add_done_callback(lambda _: on_discovery())
            stack.callback(discovery.cancel)
        yield app, all_of(*(backend.open() for backend in app.backends))


async def all_of(*steps: Awaitable[None]) -> None:
    """Run the steps concurrently. The first to fail cancels the rest."""
    tasks = [asyncio.ensure_future(step) for step in steps]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def announce(settings: Settings, listener: socket.socket) -> str:
    """Log the start-up lines and warnings, and give the URL."""
    host, port = listener.getsockname()[:2]
    url = str(URL.build(scheme="http", host=host, port=port))
    log.info("Serving on %s", url)
    if settings.shadow:
        log.info("This is shadow mode: clients get the server's own replies, and their faults are only counted.")
    if not settings.api_key and not ip_address(host).is_loopback:
        log.warning("There is no --api-key, so all who reach this port can use what the engine allows them.")
    unused = settings.model_fields_set & _ONLY_FOR_THE_BUNDLED_ENGINE
    if settings.upstream_model and not (settings.tokenizer or settings.models):
        unused.add("model")
    if unused and all(each.upstream for each in settings.backends):
        log.warning("With --upstream, these settings have no effect: %s.", ", ".join(sorted(unused)))
    return url


def announce_shutdown(requests: int) -> None:
    log.info("Shutting down. Requests to wait for: %d. A second signal stops at once.", requests)


async def until_signalled(server: AbstractAsyncContextManager[object]) -> None:
    """Run the server until a signal drains it. A second signal, or one during start-up, stops it at once."""
    main = asyncio.current_task()
    assert main is not None
    stop = asyncio.Event()
    started = False

    def on_signal() -> None:
        if stop.is_set() or not started:
            main.cancel()
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    with suppress(asyncio.CancelledError):
        async with server:
            started = True
            await stop.wait()


async def serve(settings: Settings) -> None:
    tune_process()
    # Freezing hides the libraries' objects from the garbage collector. Walking them would stall every stream.
    await until_signalled(serving(settings, on_discovery=gc.freeze))


def tune_process() -> None:
    # Each stream takes two sockets, and the usual soft limit is 1,024.
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError):  # macOS refuses its own unlimited hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    # While a thread works on a large prompt, the event loop waits this long for the GIL after each system call.
    sys.setswitchinterval(0.0005)
    # A full collection stalls every stream. At the default threshold, parsing one large body sets off several.
    gc.set_threshold(700, 10, 100)
    # Left alone, glibc keeps the memory of large bodies that are gone, in a heap for each thread.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**20)
        mallopt(_M_ARENA_MAX, 2)
