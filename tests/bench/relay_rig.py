"""What the proxy's benchmarks share: the processes, and a client that checks every stream that it times."""

import asyncio
import resource
import secrets
import sys
import time
from contextlib import contextmanager

import aiohttp
import orjson

from tests.bench.relay_source import ARGUMENTS, CALL, MODEL, output
from tests.serving import CLIENT, Child, child, environment, free_port

CHAT = "/v1/chat/completions"
KEY = f"sk-{secrets.token_hex(32)}"  # LiteLLM needs one, and the others ignore it
HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
AS_THE_SERVER_RENDERS = "--render", "server"
LOCAL, REMOTE = "the local template", "the server's own template"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOL = {"type": "function", "function": {"name": "get_weather", "description": "The forecast.", "parameters": SCHEMA}}

resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


@contextmanager
def server(command, ready="/health", **variables):
    """`command` is a function of the port."""
    port = free_port()
    with Child(command(port), port, environment(**variables)) as process:
        yield process.wait_for(ready)


def helper(name, argument):
    return server(lambda port: [sys.executable, "-m", f"tests.bench.{name}", port, argument])


@contextmanager
def proxy(source, renderer, *flags, **options):
    """It is checked that prompts are rendered where the table will say."""
    with child("serve", "--upstream", source.url, *flags, **options) as process:
        assert f"raw mode, with {renderer}" in process.output(), process.output()
        yield process


def plan(source, tokens, rate):
    CLIENT.post(f"{source.url}/plan", json=[tokens, rate]).raise_for_status()


def body(messages="What is the weather in Paris?", tools=(TOOL,)):
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    return orjson.dumps({"model": MODEL, "stream": True, "messages": messages, "tools": tools})


def session():
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=None)
    return aiohttp.ClientSession(connector=connector, timeout=timeout, headers=HEADERS)


async def read_streams(url, count):
    async def read(client, number):
        async with client.post(url + CHAT, data=body(f"What is the weather in city {number}?")) as response:
            return await response.read()

    async with session() as client:
        return await asyncio.gather(*(read(client, number) for number in range(count)))


async def first_token_seconds(client, url, data):
    start, seen = time.perf_counter(), b""
    async with client.post(url + CHAT, data=data) as response:
        async for chunk in response.content.iter_any():
            seen += chunk
            if any(delta.get("content") for delta in deltas(seen.rpartition(b"\n\n")[0])):
                seconds = time.perf_counter() - start
                await response.read()
                return seconds
    raise AssertionError(seen)


def deltas(stream):
    events = [line[6:] for line in stream.splitlines() if line.startswith(b"data: {")]
    return [choice["delta"] for event in events for choice in orjson.loads(event)["choices"]]


def is_intact(stream, tokens, *, parsed):
    """All of the prose, and the call: as a call if it was `parsed`, else as the model wrote it."""
    found, prose = deltas(stream), output(tokens)[1]
    content = "".join(delta.get("content") or "" for delta in found)
    arguments = "".join(call["function"]["arguments"] for delta in found for call in delta.get("tool_calls") or ())
    if not stream.rstrip().endswith(b"data: [DONE]"):
        return False
    if parsed:
        return content.strip() == prose.strip() and orjson.loads(arguments or "null") == ARGUMENTS
    return content == prose + CALL
