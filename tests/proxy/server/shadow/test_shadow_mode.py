"""Shadow mode, in front of a server whose every byte the test chooses."""

import asyncio
import gzip
import json
import logging
import random
from contextlib import AsyncExitStack

import httpx
import pytest
from aiohttp import web
from click.testing import CliRunner

from proxy.audit.checker import Checker
from proxy.budget import Budget
from proxy.cli import main
from proxy.config import ConfigFile
from proxy.server.lifecycle import serving
from proxy.server.shadow.model_name import ModelName
from tests.bodies import WEATHER, request_body
from tests.fakes import FakeVllm
from tests.proxy.audit.wire_replies import wire_reply
from tests.proxy.server.bodies import CALL, CHAT, COUNT, MESSAGES, RESPONSES, body
from tests.proxy.server.test_capture import captures
from tests.serving import samples, until

STORED = [
    ("GET", "/v1/responses/resp_1?stream=true"),
    ("GET", "/v1/responses/resp_1/input_items?limit=2"),
    ("POST", "/v1/responses/resp_1/cancel"),
    ("DELETE", "/v1/responses/resp_1"),
]


class Canned(FakeVllm):
    """Gives `status`, `headers` and `chunks` on the dialects' routes, and keeps each request in `received`."""

    def __init__(self, folder, **options):
        super().__init__(folder, **options)
        self.received, self.status, self.headers, self.chunks = [], 200, [], [b"{}"]
        self.may_end, self.was_left = asyncio.Event(), asyncio.Event()
        self.may_end.set()

    def say(self, path, stream=False, **reply):
        content_type, self.chunks = wire_reply(path, stream, **reply)
        self.headers = [("Content-Type", content_type)]

    def routes(self):
        paths = [CHAT, RESPONSES, MESSAGES, COUNT, "/v1/responses/{rest:.+}", "/v1/completions"]
        others = [route for route in super().routes() if route.path not in paths]
        return [*others, *(web.route("*", path, self.canned) for path in paths)]

    @web.middleware
    async def _front(self, request, handler):
        return await (
            handler(request) if request.match_info.handler == self.canned else super()._front(request, handler)
        )

    async def canned(self, request):
        self.received.append((request.method, request.raw_path, request.headers, await request.read()))
        response = web.StreamResponse(status=self.status, headers=[*self.headers, ("Date", "Thu, 1 Jan 2026")])
        await response.prepare(request)
        try:
            for chunk in self.chunks:
                await response.write(chunk)
                await asyncio.sleep(0)
            await self.may_end.wait()
        except asyncio.CancelledError:
            self.was_left.set()
            raise
        return response


@pytest.fixture
async def fake(folder):
    async with Canned(folder) as fake:
        yield fake


@pytest.fixture
def lines(caplog):
    """Waits until `count` requests have been logged, and gives the fields of their lines."""
    caplog.set_level(logging.INFO, "proxy")

    async def wait(count=1):
        def found():
            return [record.fields for record in caplog.records if record.message == "request"]

        await until(lambda: len(found()) >= count)
        return found()

    return wait


def lowered(headers):
    return {name.lower(): value for name, value in headers.items() if name != "Connection"}


async def counts(client):
    page = samples((await client.get("/metrics")).text, summed_over=())
    return {name: value for name, value in page.items() if "shadow" in name and "_total" in name and value}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
async def test_both_ways_are_untouched_and_the_fault_is_counted(proxy, fake, lines, path, stream):
    client = await proxy(shadow=True)
    fake.say(path, stream, text=f"One moment.{CALL}")
    fake.headers += [("X-Request-Id", "theirs"), ("Set-Cookie", "a=1"), ("Set-Cookie", "b=2")]
    sent = json.dumps(request_body(path, tools=[WEATHER], stream=stream), indent=3).encode()
    options = {"content": sent, "headers": {"x-api-key": "k", "Cookie": "c=3"}}
    direct, ours = (
        await client.post(f"{fake.url}{path}?a=%20", **options),
        await client.post(f"{path}?a=%20", **options),
    )
    assert (ours.status_code, ours.content) == (200, direct.content)
    assert sorted(ours.headers.raw) == sorted(direct.headers.raw)
    (_, _, direct_headers, _), (_, target, headers, data) = fake.received
    assert (target, data) == (f"{path}?a=%20", sent)
    assert lowered(headers) == lowered(direct_headers)
    [line] = await lines()
    assert (line["status"], line["shadow"], line["faults"]) == (200, "faulty", ["call_in_text"])
    assert (line["format"], line["tokens"]) == ("hermes", {"prompt": 11, "completion": 7})
    assert await counts(client) == {
        "tokensieve_shadow_faults_total{kind=call_in_text}{model=fake-model}": 1,
        "tokensieve_shadow_replies_total{model=fake-model}{result=faulty}": 1,
    }


@pytest.mark.parametrize(("method", "target"), [*STORED, ("POST", COUNT), ("POST", "/v1/responses/input_tokens")])
async def test_the_servers_own_store_and_counts_answer(proxy, fake, method, target):
    client = await proxy(shadow=True)
    fake.status, fake.chunks = 418, [b"Theirs"]
    reply = await client.request(method, target)
    assert (reply.status_code, reply.content, fake.received[0][:2]) == (418, b"Theirs", (method, target))
    assert await counts(client) == {}


async def test_a_stored_responses_id_cannot_lead_to_a_closed_route(proxy, fake):
    client = await proxy(shadow=True)
    assert (await client.get("/v1/responses/..%2F..%2Fserver_info")).status_code == 404
    assert fake.received == []


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
async def test_our_keys_still_guard_but_add_no_salt(proxy, fake, path):
    client = await proxy(shadow=True, api_key=["ours"], upstream_key="theirs")
    assert (await client.post(path, json=body())).status_code == 401
    await client.post(path, json=body(), headers={"x-api-key": "ours"})
    [(_, _, headers, data)] = fake.received
    assert json.loads(data) == body() and "x-cache-salt" not in headers and "x-api-key" not in headers
    assert headers["Authorization"] == "Bearer theirs"


@pytest.mark.parametrize("field", ["chat_template", "lora_path"])
@pytest.mark.parametrize(("api_key", "status"), [([], 200), (["ours"], 400)])
async def test_our_keys_let_no_caller_name_a_template_or_a_path(proxy, fake, field, api_key, status):
    client = await proxy(shadow=True, api_key=api_key)
    reply = await client.post(CHAT, json=body(**{field: "x"}), headers={"x-api-key": "ours"})
    assert (reply.status_code, len(fake.received)) == (status, status == 200)


@pytest.mark.parametrize(
    ("sent", "status", "chunks", "result"),
    [
        (json.dumps(body(functions=[WEATHER])), 200, None, "refused_request"),
        ("{'not': JSON}", 200, None, "refused_request"),
        (json.dumps(body()), 429, [b"Slow down"], "server_error"),
        (json.dumps(body()), 200, [b'data: {"error": {"message": "Out of memory"}}\n\n'], "server_error"),
        (json.dumps(body()), 200, [b'data: {"choices": [{"delta": {"content": "It"}}]}\n\n'], "incomplete"),
        (json.dumps(body()), 200, [b'data: {"choices": 7}\n\n'], "unreadable_reply"),
    ],
)
async def test_a_reply_that_cannot_be_checked_is_relayed_and_counted(proxy, fake, lines, sent, status, chunks, result):
    client = await proxy(shadow=True)
    fake.say(CHAT, stream=True, text="Hello.")
    fake.status, fake.chunks = status, chunks or fake.chunks
    reply = await client.post(CHAT, content=sent)
    assert (reply.status_code, reply.content) == (status, b"".join(fake.chunks))
    [line] = await lines()
    assert (line["shadow"], line["status"]) == (result, status)
    assert ("would_refuse" in line) == (result == "refused_request")
    [(name, count)] = (await counts(client)).items()
    assert f"result={result}" in name and count == 1


async def test_a_server_that_is_down_is_counted(proxy, fake, lines):
    client = await proxy(shadow=True)
    await fake.__aexit__()
    assert (await client.post(CHAT, json=body())).status_code == 502
    assert (await lines())[0]["shadow"] == "server_error"


async def test_a_history_in_the_servers_store_does_not_hinder_the_check(proxy, fake, lines):
    client = await proxy(shadow=True)
    fake.say(RESPONSES, text="No.")
    items = [{"id": "msg_1"}, {"type": "function_call_output", "call_id": "call_1", "output": "21"}]
    sent = request_body(RESPONSES, tools=[WEATHER], choice="required", previous_response_id="resp_1", input=items)
    await client.post(RESPONSES, json=sent)
    assert (await lines())[0]["faults"] == ["missing_call"]


async def test_a_compressed_reply_stays_so_and_is_checked(proxy, fake, lines):
    client = await proxy(shadow=True)
    fake.say(CHAT, text="")
    fake.chunks = [gzip.compress(fake.chunks[0])]
    fake.headers += [("Content-Encoding", "gzip"), ("Content-Length", str(len(fake.chunks[0])))]
    async with client.stream("POST", CHAT, json=body()) as reply:
        assert [chunk async for chunk in reply.aiter_raw()] == fake.chunks
    assert (await lines())[0]["faults"] == ["empty_turn"]


async def test_a_long_stream_is_checked_to_its_end(proxy, fake, lines):
    client = await proxy(shadow=True)
    fake.say(CHAT, stream=True, text="A long story. " * 1000 + CALL)
    assert (await client.post(CHAT, json=request_body(CHAT, tools=[WEATHER]))).content == b"".join(fake.chunks)
    assert (await lines())[0]["faults"] == ["call_in_text"]


@pytest.mark.parametrize(("events", "result", "status"), [(None, "faulty", 200), (2, "incomplete", 499)])
async def test_a_client_that_hangs_up_ends_the_generation(proxy, fake, lines, events, result, status):
    client = await proxy(shadow=True)
    fake.say(CHAT, stream=True, text="<think>Hm.</think>Hello.")
    fake.chunks, received = fake.chunks[:events], b""
    fake.may_end.clear()
    async with client.stream("POST", CHAT, json=body()) as reply:
        async for chunk in reply.aiter_raw():
            if (received := received + chunk) == b"".join(fake.chunks):
                break
    await until(fake.was_left.is_set)
    [line] = await lines()
    assert (line["shadow"], line["status"]) == (result, status)


async def test_a_check_that_hangs_or_fails_holds_up_no_reply(proxy, fake, lines, monkeypatch):
    may_fail, waiting = asyncio.Event(), []

    async def check(self, reply):
        waiting.append(reply)
        await may_fail.wait()
        raise RuntimeError

    monkeypatch.setattr(Checker, "check", check)
    client = await proxy(shadow=True, max_requests=1)
    fake.say(CHAT, text="Hello.")
    for count in (1, 2, 3):  # on one connection
        assert (await client.post(CHAT, json=body())).content == fake.chunks[0]
        await until(lambda count=count: len(waiting) == count)
    may_fail.set()
    assert [(line["status"], line["shadow"]) for line in await lines(3)] == [(200, "check_failed")] * 3


async def test_past_the_budget_the_check_is_dropped_and_not_the_reply(proxy, fake, lines, monkeypatch):
    monkeypatch.setattr(Budget, "capacity", 2**20)
    client = await proxy(shadow=True)
    noise = random.Random(0).randbytes(2**19).hex()
    for text in (noise, "Hello."):
        fake.say(CHAT, text=text)
        assert (await client.post(CHAT, json=body())).content == fake.chunks[0]
    assert sorted(line["shadow"] for line in await lines(2)) == ["over_budget", "sound"]

    async def all_is_returned():
        page = samples((await client.get("/metrics")).text)
        return page["tokensieve_memory_leased_bytes"] == page["tokensieve_requests_in_progress"] == 0

    await until(all_is_returned)


async def test_only_faulty_replies_are_captured_with_their_requests(proxy, fake, lines, tmp_path):
    client = await proxy(shadow=True, capture=tmp_path, capture_only_faults=True)
    sent = request_body(MESSAGES, tools=[WEATHER], stream=True)
    for count, text in enumerate(("Sunny.", CALL), 1):
        fake.say(MESSAGES, stream=True, text=text)
        await client.post(MESSAGES, json=sent)
        await lines(count)
    [capture] = captures(tmp_path)
    assert (capture["route"], capture["request"], capture["choices"][0]["result"]["content"]) == (MESSAGES, sent, CALL)
    shown = CliRunner().invoke(main, ["replay", str(*tmp_path.iterdir())], env={"COLUMNS": "200"}).stdout
    assert 'call: get_weather {"city": "Paris"}' in shown and "Choice 0, call_in_text" in shown


async def test_with_a_config_file_only_the_name_changes_and_a_stored_response_is_found(folder, tmp_path, lines):
    async with AsyncExitStack() as stack:
        small, large = [await stack.enter_async_context(Canned(folder, model=name)) for name in ("s-1", "l-1")]
        tables = f'[models.small]\nupstream = "{small.url}"\n[models.large]\nupstream = "{large.url}"\naliases = "big"'
        (tmp_path / "models.toml").write_text(f"shadow = true\nport = 0\n{tables}")
        url = await stack.enter_async_context(serving(ConfigFile(tmp_path / "models.toml").settings({})))
        client = await stack.enter_async_context(httpx.AsyncClient(base_url=url, trust_env=False, verify=False))
        large.say(RESPONSES, text="")
        small.status = 404
        sent = b'{ "metadata": {"model": "big"}, "model" : "big",\n"input": "caf\\u00e9", "temperature": 1.00}'
        assert (await client.post(RESPONSES, content=sent)).content == large.chunks[0]
        assert large.received[0][3] == sent.replace(b' : "big"', b' : "l-1"')
        await lines()
        assert "tokensieve_shadow_faults_total{kind=empty_turn}{model=large}" in await counts(client)
        assert (await client.delete("/v1/responses/resp_1", headers={"Authorization": "Bearer k"})).is_success
        assert large.received[-1][0] == "DELETE" and large.received[-1][2]["Authorization"] == "Bearer k"
        assert [(method, "Authorization" in headers) for method, _, headers, _ in small.received] == [("GET", False)]


@pytest.mark.parametrize(
    ("sent", "given", "replaced"),
    [
        (rb'{"a": "\"model\": \"x\\", "mod\u0065l": "\u00e9"}', "é", rb'{"a": "\"model\": \"x\\", "mod\u0065l": "n"}'),
        (b'{"model": "a", "b": ["model"], "model": "c"}', "c", b'{"model": "n", "b": ["model"], "model": "n"}'),
        (b'{"user": "model", "model": null}', None, None),
        (b'{"input": "never closed \\"', None, None),
    ],
)
def test_the_models_name_is_found_in_the_bytes(sent, given, replaced):
    name = ModelName(sent)
    assert (name.given, name.replaced_by("n")) == (given, replaced or sent)
