"""The proxy under load, without torch: start-up, 1,000 streams, saturation, and stalls from large requests."""

import asyncio
import base64
import io
import random
import tempfile
import time

import orjson
import uvloop

from proxy.settings import Settings
from tests.bench import relay_rig as rig
from tests.bench.relay_source import PROSE
from tests.bench.table import print_table
from tests.serving import without_torch

MB = 10**6
LIMIT = Settings().max_body_bytes
SENTENCES = PROSE.split(". ")


def run_streams(source, proxy, streams, tokens, rate):
    """Gives how many arrived intact, the tokens/s delivered, and the share of a core that the proxy used."""
    rig.plan(source, tokens, rate)
    start, cpu = time.perf_counter(), proxy.cpu_seconds()
    bodies = uvloop.run(rig.read_streams(proxy.url, streams))
    seconds, cpu = time.perf_counter() - start, proxy.cpu_seconds() - cpu
    return sum(rig.is_intact(body, tokens, parsed=True) for body in bodies), streams * tokens / seconds, cpu / seconds


def print_thousand(source, proxy, ready_seconds):
    idle = proxy.megabytes()
    intact, _, _ = run_streams(source, proxy, 1000, tokens=100, rate=10)
    print_table(
        "Start-up, and 1,000 streams at once of 100 tokens at 10 tokens/s",
        ["s until ready", "MB idle", "streams intact", "MB at the peak"],
        [[ready_seconds, idle, intact, proxy.megabytes("VmHWM")]],
    )


def print_saturation(source, proxy, streams=200, seconds=3):
    rows = []
    for rate in (50, 100, 250, 1000):
        intact, delivered, share = run_streams(source, proxy, streams, tokens=rate * seconds, rate=rate)
        rows.append([streams * rate, round(delivered), f"{share:.0%}", intact])
    print_table(
        f"Saturation: {streams} streams, one token an event. The source and the client share the machine",
        ["tokens/s offered", "tokens/s delivered", "of one core", "streams intact"],
        rows,
    )


def prose(size, rng):
    """Shuffled, so that no cache has seen it."""
    return ". ".join(rng.choices(SENTENCES, k=size // 40))[:size]


def fill(size, make):
    """As many of `make(number)` as fit in a body of that size."""
    items, room = [], size - 1000
    while (room := room - len(orjson.dumps(item := make(len(items)))) - 1) >= 0:
        items.append(item)
    return items


def large_bodies(size):
    rng = random.Random(size)
    text = prose(size, rng)

    def turns(length):
        def message(number):
            return {"role": ("user", "assistant")[number % 2], "content": text[number * length : (number + 1) * length]}

        return [*fill(size, message), {"role": "user", "content": "Go on."}]

    def tool(number):
        fields = {f"field_{n}": {"type": "string", "description": prose(160, rng)} for n in range(size // 200_000)}
        return {"type": "function", "function": {"name": f"tool_{number}", "parameters": {"properties": fields}}}

    yield "one message", rig.body(text[: int(size * 0.96)])
    yield "messages of 4,000 characters", rig.body(turns(4000))
    if size <= 2 * MB:
        yield "messages of 100 characters", rig.body(turns(100))
        yield "tools", rig.body(tools=fill(size, tool))
    else:
        image = "data:image/png;base64," + base64.b64encode(rng.randbytes(int(size * 0.74))).decode()
        yield "one image", rig.body([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": image}}]}])


async def longest_stall(url, data):
    """The longest wait for /healthz, asked every 2 ms, while the request is served."""

    async def send():
        async with client.post(url + rig.CHAT, data=io.BytesIO(data)) as response:
            await response.read()
            return response.status

    async with rig.session() as client:
        start, request, longest = time.perf_counter(), asyncio.create_task(send()), 0
        while not request.done():
            asked = time.perf_counter()
            async with client.get(f"{url}/healthz") as response:
                await response.read()
            longest = max(longest, time.perf_counter() - asked)
            await asyncio.sleep(0.002)
        return [request.result(), time.perf_counter() - start, longest * 1000]


def print_stalls(proxies):
    rows = [
        [len(data) / MB, shape, name, *uvloop.run(longest_stall(proxy.url, data)), proxy.megabytes("VmHWM")]
        for size in (2 * MB, LIMIT)
        for shape, data in large_bodies(size)
        for name, proxy in proxies.items()
        if size < LIMIT or (name == "server") == (shape == "one image")
    ]
    print_table(
        "The longest that one large request holds up the others, with a context of a million tokens",
        ["MB", "made of", "rendered by", "status", "s to serve", "ms of stall", "peak MB so far"],
        rows,
    )


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        rig.helper("relay_source", "vllm") as vllm,
        rig.helper("relay_source", "tokensieve") as bundled,
    ):
        command, start = without_torch(folder), time.perf_counter()
        with rig.proxy(bundled, rig.LOCAL, command=command) as local:
            print_thousand(bundled, local, time.perf_counter() - start)
            print_saturation(bundled, local)
            for source in (vllm, bundled):
                rig.plan(source, 64, 10_000)
            with rig.proxy(vllm, rig.REMOTE, *rig.AS_THE_SERVER_RENDERS, command=command) as remote:
                print_stalls({"proxy": local, "server": remote})


if __name__ == "__main__":
    main()
