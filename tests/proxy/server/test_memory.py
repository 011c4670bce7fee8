"""No request, and no number of them, takes the process past its memory."""

import asyncio
import gc
import gzip
import json
import tracemalloc

import pytest

from proxy.budget import Budget
from proxy.request import Message
from proxy.settings import MIB
from proxy.validation import validator
from tests.fakes import FakeVllm, Refusal, Script
from tests.proxy.server.bodies import CHAT, MESSAGES, RESPONSES, TOOLS, after_a_call, body, events
from tests.serving import samples, until

STALL = Script("Hello", fault="stall")
LEASED = "tokensieve_memory_leased_bytes"


async def gauge(client, name):
    return samples((await client.get("/metrics")).text)[name]


async def until_at_rest(client):
    async def is_at_rest():
        return await gauge(client, LEASED) == await gauge(client, "tokensieve_requests_in_progress") == 0

    await until(is_at_rest)


@pytest.mark.parametrize(
    "messages",
    [
        after_a_call(json.dumps({"rows": [{}] * 8000})),
        [{"role": "user", "content": "<tool_call>" * 4000}],
        [{"role": "user", "content": "1" * 200_000}],
    ],
    ids=["arguments", "markers", "the server's ids"],
)
async def test_what_a_small_body_grows_into_is_in_the_budget(proxy, monkeypatch, messages):
    monkeypatch.setattr(Budget, "capacity", 4 * MIB)
    client = await proxy(render="server")
    assert (await client.post(CHAT, json=body(metadata={"same size": json.dumps(messages)}))).status_code == 200
    refusal = await client.post(CHAT, json=body(messages=messages))
    assert (refusal.status_code, "--max-memory" in refusal.text) == (413, True)
    await until_at_rest(client)


def test_compiled_schemas_are_kept_by_their_size():
    for number in range(30):
        validator.compile_schema({"enum": [f"value_{number}_{at}" for at in range(3000)]}, "The schema", "tools")
    assert 0 < len(validator._cached.cache) < 30


async def test_past_the_budget_a_request_is_refused_until_there_is_room(proxy, fake):
    client, request = await proxy(max_memory=MIB), body(metadata={"padding": "a" * 4 * MIB})
    fake.script(STALL)
    running = []
    while not running or not running[-1].done():
        running.append(asyncio.create_task(client.post(CHAT, json=request)))
        await until(lambda: running[-1].done() or len(fake.generations) == len(running))
    refusal = running.pop().result()
    assert (refusal.status_code, refusal.headers["Retry-After"], len(running) > 1) == (503, "1", True)
    assert "--max-memory" in refusal.json()["error"]["message"]
    assert await gauge(client, LEASED) <= await gauge(client, "tokensieve_memory_budget_bytes")
    fake.script("Hello")
    assert (await client.post(CHAT, json=body())).status_code == 200, "large requests leave room for small ones"
    for task in running:
        task.cancel()
    await until_at_rest(client)
    assert (await client.post(CHAT, json=request)).status_code == 200


@pytest.mark.parametrize("compress", [False, True])
async def test_a_request_that_could_never_fit_is_not_told_to_retry(proxy, compress):
    client, data = await proxy(max_memory=MIB), json.dumps(body(text="a" * 20 * MIB)).encode()
    way = (
        {"content": gzip.compress(data, 1), "headers": {"Content-Encoding": "gzip"}} if compress else {"content": data}
    )
    refusal = await client.post(CHAT, **way)
    assert (refusal.status_code, "--max-memory" in refusal.text) == (413, True)
    await until_at_rest(client)


async def test_a_body_that_is_only_promised_takes_no_room(proxy):
    client = await proxy(max_memory=MIB)
    _, writer = await asyncio.open_connection("127.0.0.1", client.base_url.port)
    writer.write(f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: {20 * MIB}\r\n\r\n{{".encode())
    await until(lambda: gauge(client, LEASED))
    assert await gauge(client, LEASED) < MIB
    writer.close()
    await until_at_rest(client)


async def test_a_reply_that_outgrows_the_budget_ends_in_an_error(proxy, fake, monkeypatch):
    monkeypatch.setattr("proxy.turns.turn._BYTES_PER_TOKEN", MIB)
    client = await proxy(max_memory=MIB)
    fake.script(Script(fake.vocabulary.spell("a" * 300), pause=0.001))
    assert events((await client.post(CHAT, json=body(stream=True))).text)[-1]["error"]["code"] == "overloaded"
    await until_at_rest(client)


@pytest.mark.parametrize("stream", [True, False])
async def test_logprobs_are_charged_only_where_they_are_kept(proxy, fake, monkeypatch, stream):
    monkeypatch.setattr("proxy.turns.turn._BYTES_PER_BUFFERED_LOGPROB", MIB)
    client = await proxy(max_memory=MIB, pacing="off")
    fake.script(Script(fake.vocabulary.spell("a" * 150), pause=0.001))
    reply = await client.post(CHAT, json=body(stream=stream, logprobs=True, stop="never"))
    assert ("overloaded" in reply.text) != stream


async def test_token_ids_that_are_only_passed_on_need_little_room(proxy):
    client = await proxy(max_memory=MIB)
    assert (await client.post("/v1/completions", json={"prompt": "Hi", "ids": [1] * 150_000})).status_code != 413


def held_by_the_proxy():
    """The bytes in large blocks that were allocated since tracing began, other than by the tests themselves."""
    gc.collect()
    traces = tracemalloc.take_snapshot().traces
    return sum(
        each.size
        for each in traces
        if each.size > 10_000 and not any("/tests/" in at.filename for at in each.traceback)
    )


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
async def test_a_stream_holds_under_three_times_its_prompt_and_an_idle_connection_nothing(proxy, folder, path):
    text = "Hello there, what is the weather today? " * 3000
    async with FakeVllm(folder, context_length=10**6) as fake:
        client = await proxy(upstream=fake.url, store="off")
        data = json.dumps(body(path, text, stream=True)).encode()
        await client.post(path, content=data)
        tokens = len(fake.generations[0].prompt_ids)
        fake.script(Script("Hello there!", pause=0.05, fault="stall"), "Hello")
        tracemalloc.start(8)
        try:
            async with client.stream("POST", path, content=data) as stream:
                chunks = stream.aiter_raw()
                while b"!" not in await anext(chunks):
                    pass
                fake.requests.clear()
                fake.generations.clear()
                running = held_by_the_proxy()
                await chunks.aclose()
            await client.post(path, content=data)
            await until_at_rest(client)
            idle = held_by_the_proxy()
        finally:
            tracemalloc.stop()
    # This vocabulary has a token for nearly every character. A real one's ids are about as large as the text.
    assert len(text) < running - 4 * tokens < 2 * len(text)
    assert idle < len(text) // 4


@pytest.mark.parametrize("mode", ["raw", "chat"])
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
async def test_however_a_request_ends_its_body_does_not_wait_for_the_collector(proxy, fake, mode, stream, path):
    client = await proxy(mode=mode, store="off")
    required = {"tools": TOOLS, "tool_choice": "required"} if path == CHAT else {}
    endings = [("Hello", {}), (STALL, {}), (Script("Hello", fault="reset"), {}), (Refusal(500), {}), ("No.", required)]
    gc.freeze()  # `get_objects` then skips all that exists already, which makes it quick.
    gc.disable()
    try:
        for script, fields in endings:
            fake.script(script)
            started = len(fake.generations)
            request = asyncio.create_task(client.post(path, json=body(path, "Mark", stream=stream, **fields)))
            if script is STALL:
                await until(lambda started=started: len(fake.generations) > started)
                await asyncio.sleep(0.02)
                request.cancel()
            await asyncio.wait([request])
            await until_at_rest(client)
            assert not [each for each in gc.get_objects() if type(each) is Message and each.content == "Mark"], script
    finally:
        gc.enable()
        gc.unfreeze()
