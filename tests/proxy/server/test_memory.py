"""No request, and no number of them, takes the process past its memory."""

import asyncio
import gc
import gzip
import json
import random
import re
import socket
import sys
import tracemalloc

import pytest

from engine_adapter import machine
from proxy.budget import Budget
from proxy.errors import ApiError
from proxy.request import Message
from proxy.server import body as body_module
from proxy.server import connections
from proxy.server.body import weigh
from proxy.settings import MIB, Settings
from proxy.validation import validator
from tests.fakes import FakeVllm, Refusal, Script
from tests.proxy.server.bodies import CHAT, MESSAGES, RESPONSES, TOOLS, body, events
from tests.serving import samples, until

STALL = Script("Hello", fault="stall")
LEASED = "tokensieve_memory_leased_bytes"


async def gauge(client, name):
    return samples((await client.get("/metrics")).text)[name]


async def rests(client):
    async def is_at_rest():
        return await gauge(client, LEASED) == await gauge(client, "tokensieve_requests_in_progress") == 0

    await until(is_at_rest)


def random_json(rng, depth=0):
    def text():
        return "".join(rng.choices('",\\[{}]: aé字😀\n', k=rng.randrange(8)))

    kind = rng.randrange(5 if depth < 4 else 3)
    if kind < 3:
        return [text(), rng.random(), None][kind]
    members = [random_json(rng, depth + 1) for _ in range(rng.randrange(1, 5))]
    return members if kind == 3 else {f"{at}{text()}": member for at, member in enumerate(members)}


def count_values(value):
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(count_values, members))


@pytest.mark.parametrize("window", [1, 2, 7, 4096])
def test_weighing_counts_what_the_parser_finds(monkeypatch, window):
    monkeypatch.setattr(body_module, "_WINDOW", window)
    rng = random.Random(window)
    for _ in range(300):
        value = random_json(rng)
        raw = json.dumps(value, ensure_ascii=rng.random() < 0.5).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        weight, widest = weigh(raw, 10**6), max(json.dumps(value, ensure_ascii=False))
        assert weight.values == count_values(value), raw
        assert weight.width >= (sys.getsizeof(widest * 2000) - sys.getsizeof(widest * 1000)) // 1000, raw


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, "/v1/completions", "/tokenize"])
async def test_a_flood_of_values_is_refused_and_commas_in_a_text_are_not(proxy, path):
    client = await proxy(max_values=1000)
    refusal = await client.post(path, json=body(path, metadata=[{}] * 1000))
    assert refusal.status_code == 413
    assert "--max-values" in refusal.json()["error"]["message"]
    request = body(path, '1,"[{' * 600) if path != "/v1/completions" else {"prompt": '1,"[{' * 600}
    assert (await client.post(path, json=request)).status_code == 200


def after_a_call(arguments):
    call = {"id": "a", "type": "function", "function": {"name": "save", "arguments": arguments}}
    return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a", "content": "Saved."}]


async def test_values_in_the_arguments_of_a_past_call_count_too(proxy):
    client = await proxy(max_values=1000)
    for count, status in [(300, 200), (1000, 413)]:
        reply = await client.post(CHAT, json=body(messages=after_a_call(json.dumps({"rows": [{}] * count}))))
        assert (reply.status_code, "--max-values" in reply.text) == (status, status == 413)


@pytest.mark.parametrize(
    "messages",
    [
        after_a_call(json.dumps({"rows": [{}] * 100_000})),
        [{"role": "user", "content": "<tool_call>" * 50_000}],
        [{"role": "user", "content": "1" * 2_500_000}],
    ],
    ids=["arguments", "markers", "the server's ids"],
)
async def test_what_a_small_body_grows_into_is_in_the_budget(proxy, messages):
    client = await proxy(max_memory=MIB, render="server")
    refusal = await client.post(CHAT, json=body(messages=messages))
    assert (refusal.status_code, "--max-memory" in refusal.text) == (413, True)
    await rests(client)


def test_compiled_schemas_are_kept_by_their_size():
    for number in range(30):
        properties = {f"field_{number}_{at}": {"type": "string"} for at in range(3000)}
        validator.compile_schema({"properties": properties}, "The schema", "tools")
    assert 0 < len(validator._cached.cache) < 30


@pytest.mark.parametrize(("path", "field"), [(CHAT, "messages"), (RESPONSES, "input"), (MESSAGES, "messages")])
async def test_too_many_messages_are_refused(proxy, path, field):
    client, message = await proxy(max_messages=3), {"role": "user", "content": "Hi"}
    assert (await client.post(path, json=body(path) | {field: [message] * 3})).status_code == 200
    refusal = await client.post(path, json=body(path) | {field: [message] * 4})
    assert (refusal.status_code, "--max-messages" in refusal.text) == (400, True)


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
    await rests(client)
    assert (await client.post(CHAT, json=request)).status_code == 200


@pytest.mark.parametrize("compress", [False, True])
async def test_a_request_that_could_never_fit_is_not_told_to_retry(proxy, compress):
    client, data = await proxy(max_memory=MIB), json.dumps(body(text="a" * 20 * MIB)).encode()
    way = (
        {"content": gzip.compress(data, 1), "headers": {"Content-Encoding": "gzip"}} if compress else {"content": data}
    )
    refusal = await client.post(CHAT, **way)
    assert (refusal.status_code, "--max-memory" in refusal.text) == (413, True)
    await rests(client)


async def test_a_body_that_is_only_promised_takes_no_room(proxy):
    client = await proxy(max_memory=MIB)
    _, writer = await asyncio.open_connection("127.0.0.1", client.base_url.port)
    writer.write(f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: {20 * MIB}\r\n\r\n{{".encode())
    await until(lambda: gauge(client, LEASED))
    assert await gauge(client, LEASED) < MIB
    writer.close()
    await rests(client)


async def test_a_reply_that_outgrows_the_budget_ends_in_an_error(proxy, fake, monkeypatch):
    monkeypatch.setattr("proxy.turns.turn._BYTES_PER_TOKEN", MIB)
    client = await proxy(max_memory=MIB)
    fake.script(Script(fake.vocabulary.spell("a" * 300), pause=0.001))
    assert events((await client.post(CHAT, json=body(stream=True))).text)[-1]["error"]["code"] == "overloaded"
    await rests(client)


@pytest.mark.parametrize("stream", [True, False])
async def test_logprobs_are_charged_only_where_they_are_kept(proxy, fake, monkeypatch, stream):
    monkeypatch.setattr("proxy.turns.turn._BYTES_PER_BUFFERED_LOGPROB", MIB)
    client = await proxy(max_memory=MIB, pacing="off")
    fake.script(Script(fake.vocabulary.spell("a" * 300), pause=0.001))
    reply = await client.post(CHAT, json=body(stream=stream, logprobs=True, stop="never"))
    assert ("overloaded" in reply.text) != stream


async def test_token_ids_that_are_only_passed_on_need_little_room(proxy):
    client = await proxy(max_memory=MIB)
    assert (await client.post("/v1/completions", json={"prompt": "Hi", "ids": [1] * 150_000})).status_code != 413


def test_another_worker_never_sees_bytes_that_are_refused(monkeypatch):
    budget, seen = Budget(Settings(max_memory=MIB)), []
    lease, change = budget.open(), budget.change
    monkeypatch.setattr(budget, "change", lambda **counts: (change(**counts), seen.append(budget.leased)))
    lease.resize(MIB)
    with pytest.raises(ApiError):
        lease.resize(100 * MIB)
    assert max(seen) == MIB


def test_a_later_discovery_does_not_count_the_caches_twice(monkeypatch):
    monkeypatch.setattr("proxy.budget.resident_memory", lambda: 100 * MIB)
    budget = Budget(Settings(max_memory=1024 * MIB))
    before, lease = budget.capacity, budget.open()
    lease.resize(300 * MIB)
    lease.release()
    monkeypatch.setattr("proxy.budget.resident_memory", lambda: 300 * MIB)
    budget.measure()
    assert budget.capacity == before


@pytest.mark.parametrize(
    ("limit", "settings", "most"),
    [("1073741824", {"upstream": "http://a"}, 1024), ("4294967296", {}, 1024), ("max", {"upstream": "http://a"}, 2048)],
    ids=["a container", "one shared with the engine", "no limit"],
)
def test_the_default_follows_the_container(monkeypatch, tmp_path, limit, settings, most):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    for module in ("proxy.budget", "engine_adapter.machine"):
        monkeypatch.setattr(f"{module}.physical_memory", lambda: 8192 * MIB)
    monkeypatch.setattr("proxy.budget.resident_memory", lambda: 100 * MIB)
    budget = Budget(Settings(**settings, store="off"))
    assert (most - 250) * MIB < budget.capacity < (most - 100) * MIB
    with pytest.raises(ApiError):
        budget.open().resize(most * MIB)
    assert budget.leased == 0


def held_by_the_proxy():
    gc.collect()
    traces = tracemalloc.take_snapshot().traces
    return sum(
        each.size
        for each in traces
        if each.size > 10_000 and not any("/tests/" in at.filename for at in each.traceback)
    )


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
async def test_a_stream_holds_under_three_times_its_prompt_and_an_idle_connection_nothing(proxy, folder, path):
    text = "Hello there, what is the weather today? " * 10_000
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
            await rests(client)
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
    gc.collect()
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
            await rests(client)
            assert not [each for each in gc.get_objects() if type(each) is Message and each.content == "Mark"], script
    finally:
        gc.enable()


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
    import uvloop

    from tests.serving import in_process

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
