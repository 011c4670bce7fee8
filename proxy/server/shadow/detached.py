"""Lets a check go on after its reply has been sent, without holding up the next request on that connection.

The other middleware and the handler run in a task of their own. So the check still has the request's lease, and the
log line, the capture and shutdown all wait for it.
"""

import asyncio

from aiohttp import web
from aiohttp.typedefs import Handler

_REPLIED: web.RequestKey[asyncio.Future[web.StreamResponse]] = web.RequestKey("replied")
_running: set[asyncio.Task[None]] = set()
"""The event loop keeps only weak references to tasks."""


@web.middleware
async def detach(request: web.Request, handler: Handler) -> web.StreamResponse:
    replied = request[_REPLIED] = asyncio.Future[web.StreamResponse]()

    async def handle() -> None:
        try:
            release_connection(request, await handler(request))
        finally:
            replied.cancel()

    task = asyncio.create_task(handle())
    _running.add(task)
    task.add_done_callback(_running.discard)
    try:
        return await replied
    except asyncio.CancelledError:
        # The client has left. If the reply has not ended, cancel the generation. Otherwise let the check finish.
        if replied.cancelled():
            task.cancel()
        raise


def release_connection(request: web.Request, response: web.StreamResponse) -> None:
    """Hand the connection back to aiohttp, while the request's task goes on."""
    if not request[_REPLIED].done():
        request[_REPLIED].set_result(response)
