"""Start-up and shutdown. The port is taken before anything slow begins, and the engine outlives every stream."""

import asyncio
import gc
import logging
import resource
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from ipaddress import ip_address

from aiohttp import web

from engine_adapter.listener import BACKLOG, listen
from engine_adapter.local.options import EngineOptions
from engine_adapter.local.supervisor import Supervisor
from engine_adapter.upstream import Timeouts, Upstream
from engine_adapter.wire.limits import MAX_HEADER_BYTES
from proxy.server.app import Service
from proxy.settings import Settings
from proxy.store import open_store

log = logging.getLogger(__name__)

_ONLY_FOR_THE_BUNDLED_ENGINE = EngineOptions.model_fields.keys() - {"context_length", "trust_remote_code"}
_LAST_WRITE_SECONDS = 1.0
"""For a stream that was cut off to send its error event."""


def connect(settings: Settings, engine_socket: str | None = None) -> Upstream:
    return Upstream(
        settings.upstream or "http://engine",
        key=settings.upstream_key,
        socket=engine_socket,
        timeouts=Timeouts(settings.connect_timeout, settings.first_token_timeout, settings.stall_timeout),
        context_length=settings.context_length,
        max_event_bytes=settings.max_event_bytes,
        kind=settings.upstream_kind,
    )


@asynccontextmanager
async def serving(settings: Settings, on_discovery: Callable[[], None] = lambda: None) -> AsyncIterator[str]:
    """Run the whole proxy, and give its URL. Leaving normally drains it; leaving by an exception cuts it off."""
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listen(settings.host, settings.port))
        _drop_stalled_readers(listener, settings.client_timeout)
        supervisor = None if settings.upstream else Supervisor(settings)
        if supervisor:
            stack.push_async_callback(supervisor.stop)
        upstream, store = connect(settings, supervisor.socket if supervisor else None), open_store(settings)
        stack.push_async_callback(upstream.close)
        stack.push_async_callback(store.close)
        service = Service(settings, upstream, store)
        stack.push_async_callback(service.gateway.close)

        # Cancelling the handler of a client that has left is what cancels its generation.
        runner = web.AppRunner(
            service.application(),
            handler_cancellation=True,
            access_log=None,
            shutdown_timeout=_LAST_WRITE_SECONDS,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        stack.callback(service.traffic.cut_off)
        site = web.SockSite(runner, listener, backlog=BACKLOG)
        await site.start()

        await service.gateway.load_local()
        if supervisor:
            await supervisor.start()
            await service.gateway.warm_up()  # with our own engine, waiting would not cure a failure
        discovery = asyncio.create_task(service.probes.discover(service.gateway))
        discovery.add_done_callback(lambda _: on_discovery())
        stack.callback(discovery.cancel)
        service.traffic.opened.set()
        log.info("Serving on %s", site.name)
        _warn_of_surprises(settings, listener)
        yield site.name

        log.info("Shutting down. Requests to wait for: %d. A second signal stops at once.", len(service.traffic))
        service.probes.stopping = True
        await asyncio.sleep(settings.drain_delay)
        await service.traffic.drain(settings.grace_period)


async def serve(settings: Settings) -> None:
    """Serve until a signal. The first drains; another, or one during start-up, stops at once."""
    _allow_many_sockets()
    # While a thread works on a large prompt, the event loop waits this long after each of its system calls.
    sys.setswitchinterval(0.0005)
    main, stop, started = asyncio.current_task(), asyncio.Event(), False
    assert main is not None

    def on_signal() -> None:
        if stop.is_set() or not started:
            main.cancel()
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    with suppress(asyncio.CancelledError):
        # Unless they are frozen, each full collection stalls every stream to walk the libraries' objects.
        async with serving(settings, on_discovery=gc.freeze):
            started = True
            await stop.wait()


def _drop_stalled_readers(listener: socket.socket, seconds: float) -> None:
    """Connections inherit this. The kernel then resets one whose client takes nothing, whichever route wrote to it."""
    if sys.platform == "linux":
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(int(seconds * 1000), 2**31 - 1))


def _warn_of_surprises(settings: Settings, listener: socket.socket) -> None:
    if not settings.api_key and not ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("There is no --api-key, so all who reach this port can use what the engine allows them.")
    if settings.upstream and (unused := settings.model_fields_set & _ONLY_FOR_THE_BUNDLED_ENGINE):
        log.warning("With --upstream, these settings have no effect: %s.", ", ".join(sorted(unused)))


def _allow_many_sockets() -> None:
    """Each stream takes two, and the usual soft limit is 1,024."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError):  # macOS refuses its own unlimited hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
