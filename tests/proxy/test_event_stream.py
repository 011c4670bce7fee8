import asyncio
from types import SimpleNamespace

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from proxy.dialects.messages.writer import MessagesWriter
from proxy.event_stream import EventStream
from proxy.reply import Content

SERVED = SimpleNamespace(model="model", prompt_tokens=1)


def client_of(handler):
    app = web.Application()
    app.router.add_get("/", handler)
    return TestClient(TestServer(app))


async def test_a_client_that_does_not_read_holds_the_sender_back():
    megabytes = 0

    async def flood(request):
        nonlocal megabytes
        stream = EventStream(request, MessagesWriter(SERVED))
        while megabytes < 100:
            await stream.emit(0, [Content("x" * 2**20)])
            megabytes += 1
        return stream.response

    async with client_of(flood) as client:
        response = await client.get("/")
        await asyncio.sleep(0.3)
        assert megabytes < 30
        assert len(await response.read()) > 100 * 2**20


async def test_tokens_that_wait_together_leave_as_one_event():
    async def busy(request):
        stream = EventStream(request, MessagesWriter(SERVED))
        await stream.emit(0, [Content("a"), Content("b"), Content("c")])
        return stream.response

    async with client_of(busy) as client:
        text = await (await client.get("/")).text()
    assert text.count("text_delta") == 1 and '"text":"abc"' in text
