"""The bytes that we read never depend on which of them took the fast path."""

import asyncio
import random
from contextlib import asynccontextmanager

import aiohttp
import pytest
import uvloop

from engine_adapter.wire.fast_path import ChunkFastPath

HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"


def chunk(body):
    return b"%x\r\n%b\r\n" % (len(body), body)


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request):
    return request.param


@asynccontextmanager
async def client_of(*replies):
    """A server that answers on one connection, with a read for each piece of a reply, and then hangs up."""
    waiting = list(replies)

    async def answer(reader, writer):
        ours, waiting[:] = list(waiting), []  # a second connection gets none
        for reply in ours:
            await reader.readuntil(b"\r\n\r\n")
            for piece in reply:
                writer.write(piece)
                await asyncio.sleep(0.002)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server, asyncio.timeout(30):
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with aiohttp.ClientSession(url, read_bufsize=64) as client:
            yield client


async def read_all(client, dawdles=lambda: False):
    """The body, and how many reads took the fast path."""
    async with client.get("/") as response:
        content, body, quick = ChunkFastPath(response), b"", 0
        while True:
            data = content.is_open and await content.next_chunk()
            quick += bool(data)
            if not (data := data or await content.read()):
                return body, quick
            body += data
            if dawdles():
                await asyncio.sleep(0.005)


def test_whole_chunks_take_the_fast_path_and_the_connection_is_kept(run):
    async def check():
        reply = [HEAD, *[chunk(b"token")] * 20, END]
        async with client_of(reply, reply) as client:
            for _ in range(2):
                body, quick = await read_all(client)
                assert body == b"token" * 20
                assert quick > 0

    run(check())


@pytest.mark.parametrize("seed", range(6))
def test_any_cuts_any_pace_and_bodies_that_look_like_chunks(run, seed):
    rng = random.Random(seed)

    def reply():
        bodies = rng.choices([b"a", b"\r\n", END, chunk(b"x"), chunk(chunk(b"y")), b"z" * 300], k=25)
        pieces = [HEAD]
        for body in bodies:
            size, _, rest = chunk(body).partition(b"\r\n")
            cut = rng.randrange(1, len(rest))
            ways = [
                [size + b"\r\n", body, b"\r\n"],
                [size + b"\r\n" + rest[:cut], rest[cut:]],
                [size + b";x\r\n" + rest],
            ]
            first, *others = rng.choice([*ways, *[[chunk(body)]] * 4])
            pieces += [pieces.pop() + first if rng.random() < 0.15 else first, *others]
        return b"".join(bodies), [*pieces, END]

    async def check():
        expected, replies = zip(reply(), reply(), strict=True)
        async with client_of(*replies) as client:
            for body in expected:
                assert (await read_all(client, lambda: rng.random() < 0.15))[0] == body

    run(check())


def test_a_reply_that_is_not_chunked_is_never_taken_for_chunks(run):
    async def check():
        async with client_of([b"HTTP/1.0 200 OK\r\n\r\n", *[chunk(b"token")] * 5]) as client:
            assert await read_all(client) == (chunk(b"token") * 5, 0)

    run(check())


def test_a_hang_up_between_chunks_is_an_error(run):
    async def check():
        async with client_of([HEAD, *[chunk(b"token")] * 5]) as client:
            with pytest.raises(aiohttp.ClientPayloadError):
                await read_all(client)

    run(check())


def test_a_connection_that_returns_to_the_pool_is_left_to_aiohttp(run):
    async def check():
        reply = [HEAD, *[chunk(b"token")] * 20, END]
        async with client_of(reply, reply) as client, client.get("/") as response:
            transport, theirs = response.connection.transport, response.connection.protocol
            ChunkFastPath(response)
            assert transport.get_protocol() is not theirs
            await response.read()
            assert transport.get_protocol() is theirs

    run(check())


def test_every_callback_that_aiohttp_needs_is_forwarded():
    """A new version of aiohttp may define another. `eof_received` only stops a read timeout, which we do not set."""

    def callbacks(protocol):
        names = [name for name in dir(asyncio.Protocol) if not name.startswith("_")]
        return {name for name in names if getattr(protocol, name) is not getattr(asyncio.Protocol, name)}

    async def check():
        async with client_of([HEAD, *[chunk(b"token")] * 20, END]) as client, client.get("/") as response:
            theirs = type(response.connection.transport.get_protocol())
            assert callbacks(theirs) - callbacks(ChunkFastPath) == {"connection_made", "eof_received"}

    asyncio.run(check())
