"""Under a 1 GiB cap: 1,000 streams, bodies at the limit, clients that leave, and idle connections, all at once."""

import asyncio
import io
import json
import random
import signal
import socket
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
import uvloop

from tests.bench import relay_rig as rig
from tests.bench.memory import heavy_bodies
from tests.serving import children_of, megabytes_of
from tests.soak.test_soak import SECONDS

CAP, STREAMS, IDLE, TOKENS = 2**30, 1000, 2000, 60
ROUTES = {
    "rendered here": ("tokensieve", rig.LOCAL),
    "rendered by the server": ("vllm", rig.REMOTE, *rig.AS_THE_SERVER_RENDERS),
    "two workers": ("vllm", rig.REMOTE, "--workers", 2, "--store", "off"),
}


async def send(client, url, path, data, patience=None):
    """Send one request, and say how it ended: `whole`, `left`, or the status or code of an explicit error."""
    try:
        async with asyncio.timeout(patience or 300), client.post(url + path, data=io.BytesIO(data)) as response:
            reply = await response.read()
    except TimeoutError:
        assert patience, "a request hung"
        return "left"
    if response.status == 200:
        if b'{"error"' in reply[-500:]:
            return json.loads(reply.rpartition(b"data: ")[2])["error"]["code"]
        assert rig.is_intact(reply, TOKENS, parsed=True), reply[-500:]
        return "whole"
    assert response.status in (400, 413, 503) and json.loads(reply)["error"]["message"], reply
    assert response.status != 503 or response.headers["Retry-After"]
    return response.status


async def crowd(url, heavy):
    tally, deadline = Counter(), time.monotonic() + SECONDS

    async def keep_sending(kind, seed):
        rng = random.Random(seed)
        await asyncio.sleep(rng.random() * 6)
        while time.monotonic() < deadline:
            data = rig.body(f"What is the weather in city {rng.random()}?") if kind == "stream" else rng.choice(heavy)
            outcome = await send(client, url, rig.CHAT, data, rng.random() * 2 if kind == "abandoned" else None)
            tally[kind, outcome] += 1
            await asyncio.sleep(0 if outcome == "whole" else 0.5)

    async with rig.session() as client:
        kinds = ["stream"] * STREAMS + ["large"] * 8 + ["abandoned"] * 4
        await asyncio.gather(*map(keep_sending, kinds, range(len(kinds))))
    return tally


def connect(url):
    return socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=30)


def watch(url, pid):
    """Find the slowest /healthz on a new connection, and the peak memory. It runs apart from the load's process."""
    slowest, peak, deadline = 0, 0, time.monotonic() + SECONDS
    while (start := time.monotonic()) < deadline:
        with connect(url) as probe:
            probe.sendall(b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n")
            assert b" 200 " in probe.recv(100)
        slowest = max(slowest, time.monotonic() - start)
        peak = max(peak, sum(map(megabytes_of, [pid, *children_of(pid)])) * 1e6)
        time.sleep(0.05)
    return slowest, peak


@pytest.fixture(scope="module")
def heavy():
    return [data for _, data in heavy_bodies()]


@pytest.mark.parametrize("route", ROUTES)
def test_the_cap_holds_and_probes_are_answered(route, heavy):
    owner, renderer, *flags = ROUTES[route]
    with (
        rig.helper("relay_source", owner) as source,
        rig.proxy(source, renderer, "--max-memory", CAP, *flags) as proxy,
        ProcessPoolExecutor(1) as watcher,
        ExitStack() as idle,
    ):
        rig.plan(source, TOKENS, 10)
        watching = watcher.submit(watch, proxy.url, proxy.pid)
        for _ in range(IDLE):
            idle.enter_context(connect(proxy.url))
        tally = uvloop.run(crowd(proxy.url, heavy))
        slowest, peak = watching.result()
        peak = max(peak, proxy.megabytes("VmHWM") * 1e6)
        print(f"\n{dict(tally)}; peak {peak / 2**20:.0f} MiB; slowest probe {slowest:.2f} s")
        assert peak < CAP and slowest < 1
        assert tally["stream", "whole"] >= STREAMS and tally["abandoned", "left"] and tally["large", 503]
        assert not tally["stream", "overloaded"], "admission leaves room for running replies"
        proxy.wait_until(lambda: proxy.metrics()["tokensieve_memory_leased_bytes"] == 0, seconds=30)
        assert [line for line in proxy.log() if "exception" in line] == []


def test_abandoned_work_does_not_hold_up_shutdown(heavy):
    async def abandon(url):
        async with rig.session() as client:
            return await asyncio.gather(*(send(client, url, rig.CHAT, data, patience=1) for data in heavy))

    with (
        rig.helper("relay_source", "tokensieve") as source,
        rig.proxy(source, rig.LOCAL, "--grace-period", 1) as proxy,
    ):
        assert "left" in uvloop.run(abandon(proxy.url))
        proxy.send_signal(signal.SIGTERM)
        assert proxy.wait(5) == 0
