"""A real engine behind its real routes, in this process."""

import json
import socket
import threading
from contextlib import asynccontextmanager, contextmanager

import aiohttp

from engine_adapter.local.loading.startup import start
from engine_adapter.local.serve import serving
from engine_adapter.local.threads import ThreadGovernor
from tests.engine_adapter.local import tiny


@contextmanager
def served(folder, capacity=64, **options):
    """Yields the URL and the engine."""
    engine, model = start(tiny.options(folder, **options), folder)
    with socket.create_server(("127.0.0.1", 0)) as listener, serving(engine, model, capacity, listener) as worker:
        thread = threading.Thread(target=worker.run, args=[ThreadGovernor()])
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", engine
        finally:
            worker.stop()
            thread.join()


@asynccontextmanager
async def post(url, **body):
    body = {"seed": 0} | body  # Without one, the engine samples differently on each run.
    async with aiohttp.ClientSession() as session, session.post(f"{url}/v1/completions", json=body) as response:
        yield response


async def complete(url, **body):
    async with post(url, return_token_ids=True, **body) as response:
        return await response.json()


async def stream(url, **body):
    async with post(url, stream=True, return_token_ids=True, **body) as response:
        *events, done = [line[6:] async for line in response.content if line.strip()]
    assert done == b"[DONE]\n"
    return [json.loads(event) for event in events]
