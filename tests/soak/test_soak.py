"""A bounded mix of load, clients that leave, slow readers and failing engines, on loopback.

Every stream must end whole or in an explicit error, and the proxy must come back to where it began.
SOAK_SECONDS sets the length of each run.
"""

import asyncio
import json
import os
import random
import signal
import time
from collections import Counter

import aiohttp

from tests.fakes import HERMES, FakeVllm, Refusal, Script, build_tokenizer
from tests.outside import SMALL_MODEL
from tests.proxy.server.bodies import CALL, CHAT, MESSAGES, RESPONSES, TOOLS, body, content, events
from tests.serving import child

SECONDS = float(os.environ.get("SOAK_SECONDS", 60))
FUNCTION = TOOLS[0]["function"]
FIELDS = {
    CHAT: {"tools": TOOLS, "max_tokens": 40},
    RESPONSES: {"tools": [{"type": "function", **FUNCTION}], "max_output_tokens": 40},
    MESSAGES: {"tools": [{"name": FUNCTION["name"], "input_schema": FUNCTION["parameters"]}], "max_tokens": 40},
}
ENDS = ("response.completed", "response.incomplete", "message_stop")


def ending(path, stream, status, text):
    """How a reply ended: `whole` or `error`. Any other ending fails the test."""
    if status != 200:
        assert status != 500 or "engine" in text.lower(), text
        assert json.loads(text)["error"]["message"]
        return "error"
    last = events(text)[-1] if stream else json.loads(text)
    if last.get("error") or last.get("type") == "response.failed":
        return "error"
    if path == CHAT:
        assert last["choices"][0]["finish_reason"] and (text.endswith("data: [DONE]\n\n") or not stream), text[-500:]
    else:
        assert last["type"] in ENDS if stream else last.get("stop_reason") or last["status"] != "in_progress"
    return "whole"


async def visit(client, rng, expected):
    path, stream, habit = rng.choice(list(FIELDS)), rng.random() < 0.8, rng.choice(["eager"] * 3 + ["slow", "leaves"])
    request, text = body(path, f"Count from {rng.randrange(1000)}.", stream=stream, **FIELDS[path]), b""
    try:
        async with (
            asyncio.timeout(rng.random() / 5 if habit == "leaves" else 120),
            client.post(path, json=request) as response,
        ):
            while chunk := await response.content.read(500):
                text += chunk
                await asyncio.sleep(0.05 if habit == "slow" else 0)
    except TimeoutError:
        assert habit == "leaves", "a request hung"
        return "left"
    outcome = ending(path, stream, response.status, text.decode())
    if outcome == "whole":
        assert all(word in text for word in expected), text
    else:
        await asyncio.sleep(0.2)
    return outcome


async def crowd(url, clients, seconds, expected=()):
    tally, deadline = Counter(), time.monotonic() + seconds

    async def keep_visiting(rng):
        while time.monotonic() < deadline:
            tally[await visit(client, rng, expected)] += 1

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as client:
        await asyncio.gather(*(keep_visiting(random.Random(f"{seconds} {seed}")) for seed in range(clients)))
    return tally


def holdings(proxy):
    metrics = proxy.metrics()
    counts = {name: metrics[f"tokensieve_{name}"] for name in ("process_open_fds", "tasks", "requests_in_progress")}
    return counts | {"children": len(proxy.children())}


def at_rest(proxy):
    proxy.wait_for("/readyz")
    time.sleep(5)  # idle connections to the engine close
    return holdings(proxy), proxy.megabytes()


def assert_unharmed(proxy, before, tally):
    (held, megabytes), (held_before, megabytes_before) = at_rest(proxy), before
    print(f"\n{dict(tally)}; {megabytes_before:.0f} MB, then {megabytes:.0f} MB; {held}")
    assert set(tally) == {"whole", "error", "left"}
    assert held == held_before
    assert megabytes < megabytes_before + 10
    assert [line for line in proxy.log() if "exception" in line] == []
    assert len(proxy.log()) == len(proxy.output().splitlines()), "nothing but log lines"


def test_an_upstream_that_fails_in_every_way(tmp_path):
    rng, output = random.Random(0), f"<think>Let me think</think> Hello!{CALL}"

    def reply(_):
        fake.requests.clear()
        fake.generations.clear()
        if rng.random() < 0.8:
            return Script(output, per_chunk=rng.choice([1, 3, 100]), pause=rng.choice([0, 0.005]))
        faults = [Script(output[: rng.randrange(60)], fault=fault) for fault in ("reset", "end", "error", "stall")]
        return rng.choice([*faults, Refusal(429), Refusal(502, html="<h1>Bad Gateway</h1>")])

    fake = FakeVllm(build_tokenizer(tmp_path, ["<tool_call>", "</tool_call>", "<think>", "</think>"], template=HERMES))
    fake.script(reply)
    flags = ["--stall-timeout", 1, "--first-token-timeout", 5, "--max-requests", 90, "--store-max-bytes", "1MiB"]
    with fake.in_thread(), child("serve", "--upstream", fake.url, *flags) as proxy:
        asyncio.run(crowd(proxy.url, 100, 10))
        before = at_rest(proxy)
        assert_unharmed(proxy, before, asyncio.run(crowd(proxy.url, 100, SECONDS, (b"Hello", b"Paris"))))


def test_a_bundled_engine_that_is_killed_again_and_again():
    async def killing(proxy, seconds):
        load = asyncio.create_task(crowd(proxy.url, 8, seconds))
        while not (await asyncio.wait([load], timeout=5))[0]:
            os.kill(*proxy.children(), signal.SIGKILL)
            await asyncio.sleep(0.5)
            await asyncio.to_thread(proxy.wait_for, "/readyz")
        return load.result()

    with child("serve", "--model", SMALL_MODEL) as proxy:
        asyncio.run(killing(proxy, 10))
        before = at_rest(proxy)
        assert_unharmed(proxy, before, asyncio.run(killing(proxy, SECONDS)))
        (engine,) = proxy.children()
    assert not os.path.exists(f"/proc/{engine}")


def test_clients_that_stop_reading_hold_the_engine_back_and_lose_nothing(tmp_path):
    fake = FakeVllm(build_tokenizer(tmp_path), context_length=10**7)
    words, readers = "a" * 100_000, 2
    fake.script(Script(fake.vocabulary.spell(words)))
    request = body(stream=True, logprobs=True, top_logprobs=2)  # for many bytes a token

    async def stop_reading(proxy):
        async with aiohttp.ClientSession(proxy.url) as client:
            responses = [await client.post(CHAT, json=request) for _ in range(readers)]
            sent = None
            while sent != (sent := [seen.chunks_sent for seen in fake.generations]):  # noqa: ASYNC110
                await asyncio.sleep(2)
            assert max(sent) < len(words), "the engine was held back"
            assert proxy.megabytes() < before + 10 * readers
            return [await response.text() for response in responses]

    with fake.in_thread(), child("serve", "--upstream", fake.url, "--stall-timeout", 30) as proxy:
        before = proxy.megabytes()
        assert [content(text) for text in asyncio.run(stop_reading(proxy))] == [words] * readers
