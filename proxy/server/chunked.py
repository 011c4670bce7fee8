"""Lets a stream write its HTTP chunks straight to the socket, since aiohttp's layers cost more than a token does.

This leans on two things that aiohttp does not document: `prepare` sends a stream's headers at once, and its writer
keeps no state between chunks. A caller may write `CHUNK` itself only while the socket is open and has nothing queued.
Otherwise it must use `response.write`, which waits for a slow client and raises for one that has left.
"""

import asyncio

from aiohttp import HttpVersion11, web

CHUNK = b"%x\r\n%b\r\n"
"""Takes `(len(data), data)`. The data must not be empty, since an empty chunk ends the body."""


async def start_response(request: web.Request, response: web.StreamResponse) -> asyncio.Transport | None:
    """Send the headers. Gives the socket if the body is chunked, and None if all writes must go through aiohttp."""
    writer = await response.prepare(request)
    if response.content_length is None and request.version < HttpVersion11:
        response.force_close()  # In HTTP/1.0 only closing the connection ends the body, and aiohttp may keep it open.
    if response.headers.get("Transfer-Encoding") != "chunked":
        return None
    if writer is None or not writer.output_size:
        raise RuntimeError("This version of aiohttp is not supported: it holds back a stream's headers.")
    return request.transport
