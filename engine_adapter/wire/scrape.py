"""Fetching a server's page of metrics, in bounded time and memory."""

import asyncio

from engine_adapter.contract import Headers
from engine_adapter.wire.transport import Transport

_MAX_BYTES = 16 * 2**20
_PLAIN_TEXT = {"Accept": "text/plain; version=0.0.4", "Accept-Encoding": "identity"}


async def scrape(transport: Transport, headers: Headers) -> bytes:
    """The page, or nothing if the server has none. A page that is too long is cut at the end of a line."""
    with transport.guard():
        async with asyncio.timeout(transport.timeouts.connect):
            for path in ("/metrics", "/metrics/"):  # LiteLLM redirects the first to the second.
                async with await transport.open("GET", path, {**headers, **_PLAIN_TEXT}, None) as response:
                    if 300 <= response.status < 400:
                        continue
                    if response.status != 200:
                        break
                    try:
                        return (await response.content.readexactly(_MAX_BYTES)).rpartition(b"\n")[0]
                    except asyncio.IncompleteReadError as whole:
                        return whole.partial
    return b""
