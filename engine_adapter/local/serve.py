"""The engine as a server: the model on the calling thread, and HTTP on a second one.

Loading and decoding share a thread because each thread that calls torch gets its own OpenMP team, and with more
threads than cores OpenMP stops spinning and every small operation pays for a wake-up.
"""

import asyncio
import gc
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import uvloop
from aiohttp import web

from engine_adapter.errors import EngineError
from engine_adapter.listener import BACKLOG, listen
from engine_adapter.local.http.endpoints import EngineEndpoints
from engine_adapter.local.http.protocol import LoadedModel
from engine_adapter.local.loading.checkpoint import locate
from engine_adapter.local.options import EngineOptions
from engine_adapter.local.worker import Worker
from engine_adapter.wire.limits import MAX_HEADER_BYTES

if TYPE_CHECKING:
    from engine_adapter.local.engine import Engine

log = logging.getLogger(__name__)

HUGE_PAGES_FOLDER = Path("/sys/kernel/mm/transparent_hugepage")


def serve_engine(options: EngineOptions, host: str, port: int) -> None:
    """Blocks until Ctrl-C or SIGTERM."""
    listener = listen(host, port)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with listener, suppress(KeyboardInterrupt):
        run(options, listener, lambda: log.info("Listening on http://%s:%d.", host, listener.getsockname()[1]))


def run(options: EngineOptions, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Load the model, and then serve it on `listener` until the worker stops."""
    if find_spec("torch") is None:
        raise EngineError(500, "The bundled engine needs torch: install the `engine` extra, or pass --upstream.")
    folder = locate(options.model)
    if HUGE_PAGES_FOLDER.exists():
        # Weights are read faster from huge pages. torch looks at this once, at its first allocation.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        # Fusing weights leaves holes in the memory that they were loaded into. This lets the KV cache use them.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    # torch and transformers are imported this late because that takes seconds, and must follow the variables above. The
    # governor is made between the two imports, so that its first measurement is ready when loading starts.
    from engine_adapter.local.threads import ThreadGovernor

    governor = ThreadGovernor()
    from engine_adapter.local.loading.startup import start

    governor.adjust()
    engine, model = start(options, folder)
    gc.freeze()  # Otherwise a full collection would walk all of torch and transformers in the middle of a step.
    with serving(engine, model, options.max_batch + options.max_queue, listener) as worker:
        on_ready()
        worker.run(governor)


@contextmanager
def serving(engine: "Engine", model: LoadedModel, capacity: int, listener: socket.socket) -> Iterator[Worker]:
    """Answer HTTP on a thread while the caller runs the worker. On the way out, open streams end in an error."""
    loop = uvloop.new_event_loop()
    worker = Worker(engine, capacity, loop)

    async def open_site() -> web.AppRunner:
        site = web.AppRunner(
            EngineEndpoints(worker, model).app,
            handler_cancellation=True,
            access_log=None,
            shutdown_timeout=1,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        await site.setup()
        await web.SockSite(site, listener, backlog=BACKLOG).start()
        return site

    async def close(site: web.AppRunner) -> None:
        worker.fail_all("The engine has stopped.")
        await site.cleanup()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    thread = threading.Thread(target=loop.run_forever, name="http", daemon=True)
    thread.start()
    site = asyncio.run_coroutine_threadsafe(open_site(), loop).result()
    try:
        yield worker
    finally:
        asyncio.run_coroutine_threadsafe(close(site), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
