"""A streamed reply's framing, and what happens when its client is slow or has left."""

import asyncio
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from engine_adapter.contract import ReplyInfo
from proxy.dialects.messages.writer import MessagesWriter
from proxy.reply import Content, Finished, Usage
from proxy.server.event_stream import EventStream
from tests.replies import MESSAGES, read_stream

SERVED = SimpleNamespace(model="model", prompt_tokens=1, reply_info=ReplyInfo(), reply_id=None)


def client_of(handler, **options):
    app = web.Application()
    app.router.add_get("/", handler)
    return TestClient(TestServer(app), **options)


async def test_a_client_that_does_not_read_holds_the_sender_back():
    megabytes = 0

    async def flood(request):
        nonlocal megabytes
        stream = EventStream(request, MessagesWriter(SERVED))
        while megabytes < 50:
            await stream.emit(0, [Content("x" * 2**20)])
            megabytes += 1
        return stream.response

    async with client_of(flood) as client:
        response = await client.get("/")
        await asyncio.sleep(0.3)
        assert megabytes < 30
        assert len(await response.read()) > 50 * 2**20


async def test_tokens_that_wait_together_leave_as_one_event():
    async def busy(request):
        stream = EventStream(request, MessagesWriter(SERVED))
        await stream.emit(0, [Content("a"), Content("b"), Content("c")])
        return stream.response

    async with client_of(busy) as client:
        text = await (await client.get("/")).text()
    assert text.count("text_delta") == 1 and '"text":"abc"' in text


@pytest.mark.parametrize("version", [aiohttp.HttpVersion10, aiohttp.HttpVersion11])
async def test_every_event_is_framed_for_the_clients_version(version):
    async def count(request):
        stream = EventStream(request, MessagesWriter(SERVED))
        for number in range(50):
            await stream.emit(0, [Content(f"{number}å")])
        await stream.emit(0, [Finished("stop", Usage())])
        await stream.close(await MessagesWriter(SERVED).end(None))
        return stream.response

    async with client_of(count, version=version) as client:
        reply = read_stream(MESSAGES, await (await client.get("/")).read())
    assert reply.text == "".join(f"{number}å" for number in range(50))


async def test_an_aiohttp_that_holds_back_the_headers_is_noticed(monkeypatch):
    """Our own chunks would otherwise reach the socket before the headers."""

    async def handler(request):
        stream = EventStream(request, MessagesWriter(SERVED))
        with pytest.raises(RuntimeError, match="aiohttp"):
            await stream.emit(0, [Content("a")])
        noticed.set()
        return stream.response

    monkeypatch.setattr(web.StreamResponse, "_send_headers_immediately", False)
    noticed = asyncio.Event()
    async with client_of(handler) as client:
        await client.get("/")
    assert noticed.is_set()


async def test_emit_raises_once_the_client_has_left():
    async def abandoned(request):
        stream = EventStream(request, MessagesWriter(SERVED))
        await stream.emit(0, [Content("a")])
        request.transport.close()
        with pytest.raises(ConnectionError):
            await stream.emit(0, [Content("b")])
        noticed.set()
        return stream.response

    noticed = asyncio.Event()
    async with client_of(abandoned) as client:
        await client.get("/")
        await asyncio.wait_for(noticed.wait(), 5)
