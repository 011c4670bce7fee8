"""A server's own fields and headers, in cases that the real servers cannot be made to show here."""

import json
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.fakes import FakeBundled, FakeVllm, Script, build_tokenizer
from tests.serving import in_process

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


@asynccontextmanager
async def client_of(url, **settings):
    async with (
        in_process(upstream=url, **settings) as ours,
        aiohttp.ClientSession(ours, cookie_jar=aiohttp.DummyCookieJar()) as client,
    ):
        yield client


@asynccontextmanager
async def gateway(chat, **settings):
    """An unknown server with this chat route."""

    async def models(_):
        return web.json_response({"data": [{"id": "m"}]})

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post(CHAT, chat)])
    async with TestServer(app) as server, client_of(str(server.make_url("")), **settings) as client:
        yield client


def answering(delta=None, reason="stop", seen=None, headers=(), **fields):
    async def chat(request):
        body = await request.json()
        if seen is not None:
            seen.append(body)
        key = "delta" if body.get("stream") else "message"
        reply = {
            "choices": [{key: delta or {"content": "Hi"}, "finish_reason": reason}],
            "usage": {"prompt_tokens": 3},
            **fields,
        }
        if body.get("stream"):
            return web.Response(
                text=f"data: {json.dumps(reply)}\n\n", content_type="text/event-stream", headers=headers
            )
        return web.Response(text=json.dumps(reply, indent=2), content_type="application/json", headers=headers)

    return chat


async def events_of(response):
    if response.content_type == "application/json":
        return [await response.json()]
    return [json.loads(line[6:]) for line in (await response.text()).splitlines() if line.startswith("data: {")]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", [CHAT, "/v1/messages"])
async def test_end_to_end_headers_arrive_and_no_other(path, stream):
    kept = [("X-RateLimit-Remaining-Tokens", "7"), ("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Team", "red")]
    dropped = [("ETag", "theirs"), ("Access-Control-Allow-Origin", "*"), ("Connection", "X-Hop"), ("X-Hop", "1")]
    async with gateway(answering(headers=kept + dropped)) as client:
        response = await client.post(path, json=HELLO | {"stream": stream, "max_tokens": 9})
        assert "Hi" in await response.text()
    assert set(kept) <= set(response.headers.items())
    assert not set(dropped) & set(response.headers.items())
    assert len(response.headers.getall("Content-Type")) == len(response.headers.getall("Date")) == 1


@pytest.mark.parametrize("shadow", [False, True])
async def test_the_operators_own_session_and_spending_reach_no_caller(shadow):
    private, load = [("Set-Cookie", "session=operator"), ("X-Litellm-Key-Spend", "9")], ("endpoint-load-metrics", "1")
    keys = {"api_key": ["ours"], "upstream_key": "theirs"}
    async with gateway(answering(headers=[*private, load]), shadow=shadow, **keys) as client:
        response = await client.post(CHAT, json=HELLO, headers={"x-api-key": "ours"})
        assert "Hi" in await response.text()
    assert load in response.headers.items() and not set(private) & set(response.headers.items())


async def test_a_refusal_keeps_its_headers():
    async def chat(_):
        return web.json_response({"error": "Slow down"}, status=429, headers={"X-RateLimit-Reset-Requests": "2s"})

    async with gateway(chat) as client:
        response = await client.post(CHAT, json=HELLO)
    assert (response.status, response.headers["X-RateLimit-Reset-Requests"]) == (429, "2s")


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
async def test_reasoning_keeps_the_key_that_the_server_used(key, stream):
    async with gateway(answering({key: "Hm.", "content": "Hi"})) as client:
        text = await (await client.post(CHAT, json=HELLO | {"stream": stream})).text()
    assert f'"{key}":"Hm."' in text and text.count("Hm.") == 1


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("reason", ["content_filter", "repetition"])
async def test_the_servers_own_finish_reason_stays(reason, stream):
    async with gateway(answering(reason=reason)) as client:
        events = await events_of(await client.post(CHAT, json=HELLO | {"stream": stream}))
    assert events[-1]["choices"][0]["finish_reason"] == reason


@pytest.mark.parametrize("stream", [True, False])
async def test_a_cache_is_handed_over_in_both_directions(stream):
    seen, theirs = [], {"do_remote_prefill": True, "remote_block_ids": [4, 5]}
    usage = {"prompt_tokens": 3, "completion_tokens": 1, "cost": 0.5, "prompt_tokens_details": {"audio_tokens": 2}}
    asked = HELLO | {"kv_transfer_params": {"do_remote_decode": True}, "max_tokens": 1, "stream": stream}
    async with gateway(answering(reason="length", seen=seen, kv_transfer_params=theirs, usage=usage)) as client:
        *_, last = await events_of(await client.post(CHAT, json=asked | {"stream_options": {"include_usage": True}}))
    assert last["kv_transfer_params"] == theirs
    assert (last["usage"]["cost"], last["usage"]["prompt_tokens_details"]["audio_tokens"]) == (0.5, 2)
    assert [(body["kv_transfer_params"], body.get("stream", False)) for body in seen] == [
        ({"do_remote_decode": True}, stream)
    ]


async def test_the_other_dialects_keep_a_filters_ending_and_a_handover():
    asked = {"kv_transfer_params": {"do_remote_decode": True}}
    async with gateway(answering(reason="content_filter", kv_transfer_params={"remote_block_ids": [4]})) as client:
        message = await (await client.post("/v1/messages", json=HELLO | asked | {"max_tokens": 9})).json()
        response = await (await client.post("/v1/responses", json=asked | {"input": "Hello"})).json()
    assert (message["stop_reason"], response["incomplete_details"]) == ("refusal", {"reason": "content_filter"})
    assert message["kv_transfer_params"] == response["kv_transfer_params"] == {"remote_block_ids": [4]}


async def test_a_hint_reaches_a_gateway_and_is_given_up_if_refused():
    seen = []

    async def chat(request):
        if "store" in await request.json():
            return web.json_response({"error": "Unknown field: store"}, status=400)
        return await answering(seen=seen)(request)

    async with gateway(chat) as client:
        assert (await client.post(CHAT, json=HELLO | {"user": "ada", "store": False})).status == 200
    assert [body["user"] for body in seen] == ["ada"]


async def test_an_unknown_server_gets_its_own_field_for_a_prefill():
    seen, begun = [], [*HELLO["messages"], {"role": "assistant", "content": "Well,"}]
    async with gateway(answering(seen=seen)) as client:
        assert (await client.post(CHAT, json={"messages": begun, "continue_final_message": True})).status == 200
    assert [(body["messages"], body["continue_final_message"]) for body in seen] == [(begun, True)]


async def test_documents_reach_the_template(tmp_path):
    template = (
        "{% for d in documents or [] %}[{{ d.text }}]{% endfor %}{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    async with FakeVllm(build_tokenizer(tmp_path, template=template)) as fake, client_of(fake.url) as client:
        assert (await client.post(CHAT, json=HELLO | {"documents": [{"text": "Oslo"}]})).status == 200
    assert fake.generations[0].prompt.endswith("[Oslo]Hello")


@pytest.mark.parametrize(
    ("fields", "refused"),
    [
        ({"ignore_eos": True, "stop_token_ids": [5], "return_token_ids": True, "include_reasoning": False}, None),
        ({"min_tokens": 0, "echo": False, "add_generation_prompt": True, "priority": 3, "user": "ada"}, None),
        ({"min_tokens": 3}, "min_tokens"),
        ({"regex": "a"}, "regex"),
        ({"truncate_prompt_tokens": 3}, "truncate_prompt_tokens"),
        ({"constraint": {"grammar": "start: /x/"}}, "constraint"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"stop_token_ids": "5"}, "stop_token_ids"),
    ],
    ids=str,
)
async def test_the_bundled_engine_refuses_only_what_it_cannot_honour(folder, fields, refused):
    async with FakeBundled(folder) as fake, client_of(fake.url) as client:
        reply = await (await client.post(CHAT, json=HELLO | fields)).json()
    assert reply.get("error", {}).get("param") == refused and len(fake.generations) == (refused is None)


@pytest.mark.parametrize("per_chunk", [1, 3])
async def test_the_ids_are_those_that_usage_counts(fake, folder, per_chunk):
    fake.script(Script("<think>Hm.</think>It is sunny. Really.", per_chunk))
    async with client_of(fake.url) as client:
        for stream in (True, False):
            asked = {
                "stream": stream,
                "stream_options": {"include_usage": True},
                "return_token_ids": True,
                "stop": "sunny",
            }
            events = await events_of(await client.post(CHAT, json=HELLO | asked))
            ids = [id for event in events for choice in event["choices"] for id in choice.get("token_ids", ())]
            assert fake.vocabulary.decode(ids) == "<think>Hm.</think>It is sunny"
            assert len(ids) == events[-1]["usage"]["completion_tokens"]
            assert events[0]["prompt_token_ids"] == fake.generations[-1].prompt_ids


async def test_hidden_reasoning_is_not_spelled_out_by_ids_or_logprobs(fake):
    fake.script("<think>Secret.</think>Hi")
    async with client_of(fake.url) as client:
        asked = {"include_reasoning": False, "return_token_ids": True, "logprobs": True}
        [choice] = (await (await client.post(CHAT, json=HELLO | asked)).json())["choices"]
    assert choice["message"] == {"role": "assistant", "content": "Hi"}
    assert not (choice.get("token_ids") or choice["logprobs"]["content"])
