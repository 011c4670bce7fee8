"""The yardstick: an aiohttp relay that decodes each event and encodes it again, and does nothing else.

`python -m tests.bench.relay_bare PORT UPSTREAM`
"""

import sys

import aiohttp
import orjson
from aiohttp import web

from tests.bench.relay_source import run

SESSION = web.AppKey("session", aiohttp.ClientSession)


async def relay(request):
    async with request.app[SESSION].post(request.path, json=await request.json()) as upstream:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        rest = b""
        while data := await upstream.content.readany():
            *events, rest = (rest + data).split(b"\n\n")
            for event in events:
                payload = event[6:] if event == b"data: [DONE]" else orjson.dumps(orjson.loads(event[6:]))
                await response.write(b"data: " + payload + b"\n\n")
    return response


async def health(_):
    return web.Response()


async def session(app):
    async with aiohttp.ClientSession(sys.argv[2], connector=aiohttp.TCPConnector(limit=0)) as app[SESSION]:
        yield


if __name__ == "__main__":
    app = web.Application()
    app.cleanup_ctx.append(session)
    app.add_routes([web.post("/v1/chat/completions", relay), web.get("/health", health)])
    run(app, sys.argv[1])
