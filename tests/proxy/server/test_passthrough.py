"""Routes that pass through the whole proxy, to a server that only records and answers."""

import asyncio
import gzip
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from engine_adapter.servers.kinds import KINDS
from tests.engine_adapter.connected import MARKERS
from tests.fakes import FakeOvms, FakeVllm, Script, build_tokenizer
from tests.serving import in_process


@asynccontextmanager
async def proxied(handler, **settings):
    async def models(_):
        return web.json_response({"data": [{"id": "a"}, {"id": "b"}]})

    async def absent(_):
        raise web.HTTPNotFound

    app = web.Application()
    signs = [web.get(kind.signature[0], absent) for kind in KINDS.values() if kind.signature]
    app.add_routes([web.get("/v1/models", models), *signs, web.route("*", "/{_:.*}", handler)])
    async with (
        TestServer(app) as server,
        in_process(upstream=str(server.make_url("")), **settings) as url,
        aiohttp.ClientSession(url, auto_decompress=False) as client,
    ):
        yield client


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/completions", "/v1/audio/transcriptions", "/rerank"])
async def test_bytes_status_and_end_to_end_headers_pass_both_ways(path):
    sent, answer, seen = bytes(range(256)) * 100, gzip.compress(b"\x00audio"), []

    async def handler(request):
        seen.append((request.raw_path, request.headers, await request.read()))
        headers = {"Content-Encoding": "gzip", "Retry-After": "3", "Access-Control-Allow-Origin": "*"}
        return web.Response(status=429, body=answer, headers=headers, content_type="audio/wav")

    headers = {"Content-Type": "multipart/form-data; boundary=b", "Authorization": "Bearer theirs", "X-Session-ID": "7"}
    async with proxied(handler) as client, client.post(f"{path}?a=%2520", data=sent, headers=headers) as response:
        assert (response.status, await response.read(), response.content_type) == (429, answer, "audio/wav")
        assert (response.headers["Retry-After"], response.headers["Content-Encoding"]) == ("3", "gzip")
        assert "Access-Control-Allow-Origin" not in response.headers
    [(their_path, their_headers, body)] = seen
    assert (their_path, body) == (f"{path}?a=%2520", sent)
    assert {name: their_headers[name] for name in headers} == headers


async def test_other_routes_are_closed_until_listed():
    async def handler(request):
        return web.Response(text=f"{request.method} {request.path}")

    async with proxied(handler, pass_route=["/slots", "/slots", "/v1/embeddings"]) as client:
        assert await (await client.get("/slots")).text() == "GET /slots"
        assert await (await client.delete("/slots")).text() == "DELETE /slots"
        for path in ("/server_info", "/slots/0", "/v1/load_lora_adapter", "/v1/audio/other"):
            response = await client.post(path)
            assert response.status == 404 and "--pass-route" in await response.text()


async def echo(request):
    return web.Response(body=await request.read())


async def test_harmless_routes_pass_by_their_own_method_alone():
    async with proxied(echo) as client:
        sent = b'{ "prompt": "Hi", "chat_template": null, "chat_template_kwargs": {"enable_thinking": false} }'
        assert await (await client.post("/tokenize", data=sent)).read() == sent
        assert (await client.get("/version")).status == (await client.post("/ping")).status == 200
        assert (await client.post("/version")).status == (await client.delete("/tokenize")).status == 405


@pytest.mark.parametrize("path", ["/tokenize", "/invocations", "/v1/chat/completions/batch", "/generate"])
@pytest.mark.parametrize(
    "body",
    [
        b'{"chat_template": "{{ 1 }}"}',
        b'{"chat_\\u0074emplate": "{{ 1 }}"}',
        b'{"chat_template": null, "chat_template": "{{ 1 }}"}',
        '{"chat_template": "{{ 1 }}"}'.encode("utf-16"),
        b'{"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}',
        b'{"lora_path": "/adapters/one"}',
        b"chat_template=1",
    ],
)
async def test_a_harmless_route_takes_no_template_or_path(path, body):
    async with proxied(echo) as client:
        assert (await client.post(path, data=body)).status == 400


async def test_openais_own_routes_take_no_template():
    async with proxied(echo) as client:
        assert (await client.post("/v1/embeddings", json={"chat_template": "{{ 1 }}"})).status == 400
        assert (await client.post("/v1/completions", json={"lora_path": "loaded-adapter"})).status == 200


async def test_a_listed_route_is_not_looked_into():
    async with proxied(echo, pass_route=["/tokenize"]) as client:
        assert (await client.post("/tokenize", json={"chat_template": "{{ 1 }}"})).status == 200


async def test_a_redirect_is_relayed_and_not_followed():
    async def handler(request):
        return web.Response(status=307, headers={"Location": "/elsewhere"})

    async with proxied(handler) as client:
        response = await client.post("/v1/embeddings", allow_redirects=False)
    assert (response.status, response.headers["Location"]) == (307, "/elsewhere")


@pytest.mark.parametrize(("api_key", "arrives"), [([], "Bearer ours"), (["ours"], "Bearer secret")])
async def test_the_upstream_key_replaces_a_callers_only_behind_our_own(api_key, arrives):
    async def handler(request):
        return web.Response(text=request.headers.get("Authorization", "none"))

    async with proxied(handler, upstream_key="secret", api_key=api_key) as client:
        assert await (await client.post("/v1/embeddings", headers={"Authorization": "Bearer ours"})).text() == arrives
        assert "secret" not in await (await client.post("/v1/embeddings")).text()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return build_tokenizer(tmp_path_factory.mktemp("model"), MARKERS)


@asynccontextmanager
async def completion(fake, script, **settings):
    async with fake, in_process(upstream=fake.url, **settings) as url, aiohttp.ClientSession(url) as client:
        fake.script(script)
        yield await client.post("/v1/completions", json={"model": fake.model, "prompt": "Hi", "stream": True})


async def test_a_stream_arrives_as_it_is_made_and_leaving_cancels_it(folder):
    async with completion(fake := FakeVllm(folder), Script("Hello", fault="stall")) as response:
        async with asyncio.timeout(5):
            assert b'"Hello"' in await response.content.readline()
        response.close()
        await fake.disconnect()


@pytest.mark.parametrize("fault", ["reset", "stall"])
async def test_a_broken_stream_does_not_look_whole(folder, fault):
    async with completion(FakeVllm(folder), Script("Hello", fault=fault), stall_timeout=0.2) as response:
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()


async def test_ovms_is_reached_under_its_own_prefix(folder):
    async with completion(FakeOvms(folder), "Hello") as response:
        assert b'"Hello"' in await response.read()


@pytest.mark.parametrize("settings", [{}, {"api_key": ["ours"], "upstream_key": "theirs"}], ids=["theirs", "ours"])
async def test_a_route_that_the_server_leaves_open_needs_the_key_that_chat_needs(folder, settings):
    async with (
        FakeVllm(folder, key="theirs") as fake,
        in_process(upstream=fake.url, **settings) as url,
        aiohttp.ClientSession(url) as client,
    ):
        for key, status in (("ours" if settings else "theirs", 200), ("wrong", 401)):
            response = await client.post("/tokenize", json={"prompt": "Hi"}, headers={"Authorization": f"Bearer {key}"})
            assert response.status == status


async def test_completions_are_salted_by_key_as_chat_is(folder):
    async with (
        FakeVllm(folder) as fake,
        in_process(upstream=fake.url, api_key=["first", "second"]) as url,
        aiohttp.ClientSession(url) as client,
    ):
        body = {"model": fake.model, "prompt": "Hi", "stream": True}
        for key in ("first", "second"):
            await (await client.post("/v1/completions", json=body, headers={"x-api-key": key})).read()
        chat = {"messages": [{"role": "user", "content": "Hi"}]}
        await client.post("/v1/chat/completions", json=chat, headers={"x-api-key": "first"})
    first, second, first_by_chat = (generation.body["cache_salt"] for generation in fake.generations)
    assert first == first_by_chat != second
