"""The proxy's memory: at rest, for running streams and idle connections, and while it prepares one heavy request."""

import asyncio
import random
import socket
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import orjson
import uvloop

from tests.bench import relay_rig as rig
from tests.bench.load import LIMIT, MB, large_bodies, prose
from tests.bench.table import print_table
from tests.serving import CLIENT, without_torch


def heavy_bodies():
    """At the limit on size, or small ones that grow into much more."""
    yield from large_bodies(LIMIT)
    question = {"role": "user", "content": "Hi"}
    yield "text with one emoji", rig.body(prose(LIMIT // 2, random.Random(0)) + "🌤")
    yield "control tokens", rig.body("<|im_end|>" * 100_000)
    yield "50,000 short messages", rig.body([question | {"content": f"Line {at}"} for at in range(50_000)])
    fields = orjson.loads(rig.body())
    yield "500,000 values", orjson.dumps(fields | {"chat_template_kwargs": {"rows": [[1.5]] * 250_000}})
    yield "9 million values", orjson.dumps(fields | {"chat_template_kwargs": {"rows": [{}] * 9_000_000}})
    call = {"id": "a", "type": "function", "function": {"name": "save", "arguments": f'{{"a": [{"{}," * 250_000}1]}}'}}
    yield "500,000 values in a past call", rig.body([question, {"role": "assistant", "tool_calls": [call]}, question])


def held_by_streams(source, proxy, count, size):
    """Megabytes, once every stream has its first token."""

    async def hold():
        rng, responses = random.Random(size), []
        async with rig.session() as client:
            for _ in range(count):
                responses.append(await client.post(proxy.url + rig.CHAT, data=rig.body(prose(size, rng))))
                assert responses[-1].status == 200
            await asyncio.sleep(1)
            return proxy.megabytes()

    rig.plan(source, 1000, 0.1)
    return uvloop.run(hold())


def held_by_idle_connections(proxy, count):
    connections = []
    for _ in range(count):
        connections.append(socket.create_connection(("127.0.0.1", urlsplit(proxy.url).port)))
        connections[-1].sendall(b"GET /readyz HTTP/1.1\r\nHost: a\r\n\r\n")
        connections[-1].recv(1000)
    return proxy.megabytes()


def preparing(proxy, data):
    Path(f"/proc/{proxy.pid}/clear_refs").write_text("5")  # This resets the peak.
    before, start = proxy.megabytes(), time.perf_counter()
    status = CLIENT.post(proxy.url + rig.CHAT, content=data, timeout=120).status_code
    return status, time.perf_counter() - start, proxy.megabytes("VmHWM") - before


def main():
    with tempfile.TemporaryDirectory() as folder, rig.helper("relay_source", "tokensieve") as source:
        command, rows = without_torch(folder), []

        def fresh_proxy():
            return rig.proxy(source, rig.LOCAL, command=command)

        for count, size in [(100, 30_000), (1000, 30_000), (100, 300_000)]:
            with fresh_proxy() as proxy:
                at_rest = proxy.megabytes()
                added = held_by_streams(source, proxy, count, size) - at_rest
                rows.append([f"{count:,} streams with prompts of {size // 1000} KB", at_rest, added])
        for count in (1000, 10_000):
            with fresh_proxy() as proxy:
                at_rest = proxy.megabytes()
                rows.append([f"{count:,} idle connections", at_rest, held_by_idle_connections(proxy, count) - at_rest])
        print_table("Resident memory", ["holding", "MB at rest", "MB added"], rows)

        rig.plan(source, 64, 10_000)
        text = [("text", rig.body(prose(size, random.Random(size)))) for size in (300_000, 3 * MB)]
        with fresh_proxy() as proxy:
            rows = [[len(data) / MB, shape, *preparing(proxy, data)] for shape, data in [*text, *heavy_bodies()]]
        print_table(
            "One request, with a context of a million tokens", ["MB", "made of", "status", "s", "MB added"], rows
        )


if __name__ == "__main__":
    main()
