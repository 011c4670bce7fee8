"""Idle connections are bounded in time and in bytes, and waiting ones are accepted promptly."""

import asyncio
import re
import socket

import pytest
import uvloop

from proxy.server import connections
from tests.fakes import FakeVllm, Script
from tests.proxy.server.bodies import CHAT, body
from tests.serving import in_process, until


async def is_closed(reader):
    try:
        return await asyncio.wait_for(reader.read(), 10) is not None
    except ConnectionError:
        return True


@pytest.mark.parametrize("sent", [b"", b"POST /v1/chat", b"GET /readyz HTTP/1.1\r\nHost: a\r\n\r\n"])
async def test_an_idle_connection_is_closed_in_time(proxy, sent):
    client = await proxy(idle_timeout=0.2)
    reader, writer = await asyncio.open_connection("127.0.0.1", client.base_url.port)
    writer.write(sent)
    assert await is_closed(reader)


async def test_the_longest_idle_connection_makes_room_and_a_busy_one_never_does(proxy, fake, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_CONNECTION_BYTES", 100_000)
    client = await proxy()
    fake.script(Script("Hello", delay=1))
    busy = asyncio.create_task(client.post(CHAT, json=body()))
    await until(lambda: fake.generations)
    idle = [await asyncio.open_connection("127.0.0.1", client.base_url.port) for _ in range(30)]
    assert await is_closed(idle[0][0])
    reader, writer = idle[-1]
    writer.write(b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n")
    assert b"200" in await reader.readline()
    assert (await busy).status_code == 200


async def test_headers_without_end_are_cut_off(proxy):
    client = await proxy()
    reader, writer = await asyncio.open_connection("127.0.0.1", client.base_url.port)
    writer.write(b"GET /healthz HTTP/1.1\r\n" + b"".join(b"X-%d: %b\r\n" % (at, b"a" * 60_000) for at in range(20)))
    assert await is_closed(reader)


@pytest.mark.parametrize(("path", "most_turns"), [(b"/healthz", 3), (b"/healthz?through=aiohttp", 20)])
def test_waiting_connections_are_all_accepted_in_a_few_turns_of_the_loop(folder, path, most_turns):
    async def turns_to_answer(count):
        async with FakeVllm(folder) as fake, in_process(upstream=fake.url) as url:
            clients = [socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) for _ in range(count)]
            for client in clients:
                client.sendall(b"GET %b HTTP/1.1\r\nHost: a\r\n\r\n" % path)
            clients[-1].setblocking(False)
            for turn in range(1000):
                await asyncio.sleep(0)
                try:
                    assert re.fullmatch(rb'HTTP/1.1 200 .*\r\n{"status": "ok"}', clients[-1].recv(1000), re.DOTALL)
                    return turn
                except BlockingIOError:
                    pass
            return None

    assert uvloop.run(turns_to_answer(100)) < most_turns
