"""Requests in progress are bounded in number, size and time, and at shutdown each ends whole or in an error."""

import asyncio
import gzip
import json
import socket
import sys

import httpx
import pytest

from proxy.cli.flags import Setting, flag_name
from proxy.settings import Limits, Settings
from tests.fakes import Script
from tests.outside import ROOT
from tests.proxy.server.bodies import CHAT, MESSAGES, RESPONSES, body, content, events
from tests.serving import in_process, until

STALL = Script("Hello", fault="stall")


async def test_past_the_limit_a_request_is_refused_until_a_place_is_free(proxy, fake):
    client = await proxy(max_requests=2)
    fake.script(STALL, STALL, "Hello")
    running = [asyncio.create_task(client.post(CHAT, json=body())) for _ in range(2)]
    await until(lambda: len(fake.generations) == 2)
    refusal = await client.post(CHAT, json=body())
    assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "1")
    assert "--max-requests" in refusal.json()["error"]["message"]
    assert (await client.get("/readyz")).status_code == 200
    for request in running:
        request.cancel()
    await until(lambda: all(seen.disconnected for seen in fake.generations))
    assert (await client.post(CHAT, json=body())).status_code == 200


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
async def test_a_large_body_is_refused_however_it_is_sent(proxy, fake, path):
    client, data = await proxy(max_body_bytes=1000), json.dumps(body(text="a" * 2000)).encode()

    async def chunked():
        yield data

    compressed = {"content": gzip.compress(data), "headers": {"Content-Encoding": "gzip"}}
    for way in ({"content": data}, {"content": chunked()}, compressed):
        refusal = await client.post(path, **way)
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (413, "request_too_large")
    assert not fake.generations


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("script", [STALL, Script("Hello", delay=60)], ids=["in mid-stream", "before the first token"])
async def test_a_client_that_leaves_cancels_its_generation(proxy, fake, stream, script):
    client = await proxy()
    fake.script(script)
    request = asyncio.create_task(client.post(CHAT, json=body(stream=stream)))
    await until(lambda: fake.generations)
    request.cancel()
    await until(lambda: fake.generations[0].disconnected)


async def shut_down_during(fake, path, request, **settings):
    """The reply to a request that was running when shutdown began."""
    async with httpx.AsyncClient(trust_env=False, verify=False) as client:
        async with in_process(upstream=fake.url, **settings) as url:
            reply = asyncio.create_task(client.post(url + path, json=request))
            await until(lambda: fake.generations and fake.generations[0].chunks_sent)
        return await reply


async def test_shutdown_lets_a_stream_finish(fake):
    fake.script(Script("Hello! How can I help you today?", pause=0.03))
    reply = await shut_down_during(fake, CHAT, body(stream=True), grace_period=60)
    assert content(reply.text) == "Hello! How can I help you today?"
    assert reply.text.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
async def test_a_stream_that_outlasts_the_grace_period_ends_in_an_error_event(fake, path):
    fake.script(STALL)
    reply = await shut_down_during(fake, path, body(path, stream=True), grace_period=0.05)
    assert "shutting down" in json.dumps(events(reply.text)[-1])
    await fake.disconnect()


async def test_an_unstreamed_request_that_outlasts_it_is_told_to_retry(fake):
    fake.script(STALL)
    reply = await shut_down_during(fake, CHAT, body(), grace_period=0.05)
    assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")


async def test_a_passed_stream_that_outlasts_it_does_not_look_whole(fake):
    fake.script(STALL)
    with pytest.raises(httpx.TransportError):
        await shut_down_during(fake, "/v1/completions", {"prompt": "Hi", "stream": True}, grace_period=0.05)


async def send_head(client, data):
    reader, writer = await asyncio.open_connection(client.base_url.host, client.base_url.port, limit=1024)
    writer.write(f"POST {CHAT} HTTP/1.1\r\nHost: proxy\r\nContent-Length: {len(data)}\r\n\r\n".encode())
    return reader, writer


async def test_a_body_that_never_comes_gives_up_its_place(proxy, fake):
    client = await proxy(max_requests=1, client_timeout=0.1)
    reader, writer = await send_head(client, b"{}")
    assert b" 408 " in await reader.readline()
    fake.script("Hello")
    assert (await client.post(CHAT, json=body())).status_code == 200
    writer.close()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can time out a peer that reads nothing")
async def test_a_client_that_stops_reading_gives_up_its_generation(proxy, fake):
    client, data = await proxy(client_timeout=0.5), json.dumps(body(stream=True)).encode()
    fake.script(Script("word " * 20_000, fault="stall"))
    _, writer = await send_head(client, data)
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    writer.write(data)
    await until(lambda: fake.generations and fake.generations[0].disconnected)
    writer.close()


def test_the_manual_lists_every_limit_with_its_default():
    manual = (ROOT / "docs/operations.md").read_text()
    for name, field in Settings.model_fields.items():
        if name in Limits.model_fields or name.endswith(("_timeout", "_max_bytes")):
            assert f"| `{flag_name(name)}` | {Setting(name, field).default} |" in manual
