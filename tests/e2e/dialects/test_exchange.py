"""HTTP around a reply: bodies as people send them, errors, keep-alives, and clients that stall or leave."""

import asyncio
import json

import pytest

from tests.bodies import WEATHER, request_body
from tests.fakes import Refusal, Script
from tests.replies import CHAT, MESSAGES, RESPONSES, Reply, read_error, read_reply
from tests.scripted import call, scripted, thought
from tests.serving import free_port, in_process, until


def keep_alives(path, events):
    if path == CHAT:
        chunks = [event["choices"][0] for event in events[:-1] if event["choices"]]
        return sum(not chunk["delta"] and not chunk["finish_reason"] for chunk in chunks)
    return sum(event["type"] in ("ping", "response.in_progress") for event in events) - (path == RESPONSES)


@pytest.mark.parametrize("content_type", [None, "application/x-www-form-urlencoded", "text/plain; charset=latin-1"])
async def test_a_body_is_read_whatever_its_content_type(proxy, path, content_type):
    body = request_body(path, "Hej då \ud83d", tools=[{"name": "ping"}], temperature=None, stream=None)
    headers = {"Content-Type": content_type} if content_type else {}
    response = await proxy.http.post(f"{path}?beta=true", content=json.dumps(body).encode("utf-8-sig"), headers=headers)
    assert read_reply(path, response) == Reply("Hello!", ending="stop")
    assert "Hej då \ufffd" in proxy.prompt


async def test_a_long_integer_in_a_schema_reaches_the_model_unchanged(proxy, path, stream):
    tool = {"name": "pick", "parameters": {"type": "object", "properties": {"n": {"maximum": 10**30 + 1}}}}
    assert (await proxy.ask(path, tools=[tool], stream=stream)).text == "Hello!"
    assert str(10**30 + 1) in proxy.prompt


@pytest.mark.parametrize(
    "arguments",
    ["", '{"city": "Pa', "null", "[1]", r'{"city": "\ud83d"}', '{"city": NaN}', pytest.param("[" * 50_000, id="deep")],
)
async def test_broken_arguments_in_history_do_not_block_the_conversation(proxy, arguments):
    made = {"id": "a", "type": "function", "function": {"name": "not_offered", "arguments": arguments}}
    body = request_body(CHAT, tools=[WEATHER])
    body["messages"] += [{"role": "assistant", "tool_calls": [made]}, {"role": "tool", "content": "Bad call."}]
    assert await proxy.send(CHAT, body) == Reply("Hello!", ending="stop")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"temperature": "hot"}, "temperature"),
        ({"tools": [WEATHER], "choice": "get_time"}, "get_time"),
        ({"tools": [{"name": "f", "parameters": {"type": "thing"}}]}, "schema"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"text": "x" * 210_000}, "context_length_exceeded"),
    ],
    ids=["wrong type", "tool not offered", "invalid schema", "reserved variable", "too long"],
)
async def test_bad_input_is_a_400_even_for_a_stream(proxy, path, fields, words):
    response = await proxy.http.post(path, json=request_body(path, stream=True, **fields))
    assert response.status_code == 400 and words in str(read_error(path, response.json()))
    assert not proxy.engine.generations


async def test_bad_json_has_the_dialects_shape(proxy, path):
    response = await proxy.http.post(path, content=b'{"model": ')
    assert response.status_code == 400 and read_error(path, response.json())["type"] == "invalid_request_error"


async def test_an_engines_refusal_keeps_its_status(proxy, path, stream):
    proxy.engine.script(Refusal(429, "Busy", {"Retry-After": "7"}))
    response = await proxy.http.post(path, json=request_body(path, stream=stream))
    assert (response.status_code, response.headers["Retry-After"]) == (429, "7")
    assert read_error(path, response.json())["type"] == "rate_limit_error"


async def test_an_unreachable_engine_is_a_502(proxy, path):
    async with in_process(upstream=f"http://127.0.0.1:{free_port()}") as url:
        response = await proxy.http.post(url + path, json=request_body(path, stream=True))
    assert response.status_code == 502 and "--upstream" in read_error(path, response.json())["message"]


@pytest.mark.parametrize("fault", ["reset", "end", "error"])
async def test_a_broken_engine_stream_is_an_error_and_never_a_stop(proxy, path, stream, fault):
    proxy.engine.script(Script("Sunny", fault=fault, pause=0.002))
    assert await proxy.ask(path, stream=stream) == Reply("Sunny" if stream else "", ending="error")


async def test_front_proxies_are_told_not_to_buffer(proxy, path):
    response = await proxy.http.post(path, json=request_body(path, stream=True))
    assert (response.headers["X-Accel-Buffering"], response.headers["Cache-Control"]) == ("no", "no-cache")


@pytest.mark.parametrize("wait", [{"delay": 0.25}, {"pause": 0.02}], ids=["prefill", "held call"])
async def test_real_events_fill_a_silence(tokenizer, path, wait):
    async with scripted(tokenizer, keep_alive=0.03) as proxy:
        proxy.engine.script(Script(call("get_weather", city="Paris"), **wait))
        reply = await proxy.ask(path, tools=[WEATHER], stream=True)
    assert reply.calls == [("get_weather", {"city": "Paris"})] and keep_alives(path, reply.wire) >= 2


@pytest.mark.parametrize("script", [Script("x", delay=60), Script("x", fault="stall")], ids=["prefill", "decoding"])
async def test_a_client_that_leaves_cancels_the_generation(proxy, path, stream, script):
    proxy.engine.script(script)
    asking = asyncio.create_task(proxy.ask(path, stream=stream))
    await until(lambda: proxy.engine.generations)
    asking.cancel()
    await proxy.engine.disconnect()


async def test_chat_fields_reach_the_engine(proxy):
    fields = {"temperature": 0.5, "seed": 3, "presence_penalty": 1, "logit_bias": {"5": -100}, "typical_p": 0.9}
    await proxy.ask(CHAT, **fields, limit=77, user="ana", chat_template_kwargs={"enable_thinking": False})
    sent = proxy.engine.generations[0].body
    assert sent.items() >= (fields | {"max_tokens": 77}).items() and "user" not in sent
    assert proxy.prompt.endswith("<think>\n\n</think>\n\n")


async def test_chat_logprobs_are_the_same_streamed_or_not(proxy):
    whole = await proxy.ask(CHAT, logprobs=True, top_logprobs=1)
    tokens = whole.wire["choices"][0]["logprobs"]["content"]
    chunks = (await proxy.ask(CHAT, logprobs=True, top_logprobs=1, stream=True)).wire[:-2]
    assert [token for c in chunks for token in c["choices"][0].get("logprobs", {"content": []})["content"]] == tokens
    assert "".join(token["token"] for token in tokens).startswith("Hello!")


async def test_each_of_n_choices_arrives(proxy):
    proxy.engine.script("One", thought("Hm.") + "Two", "Three")
    body = (await proxy.ask(CHAT, n=3)).wire
    assert sorted(choice["message"]["content"] for choice in body["choices"]) == ["One", "Three", "Two"]
    assert body["usage"]["completion_tokens_details"]["reasoning_tokens"] > 0


async def test_the_operator_chooses_the_reasoning_key(tokenizer):
    async with scripted(tokenizer, reasoning_key="reasoning_content") as proxy:
        proxy.engine.script(thought("Hm.") + "Sunny.")
        message = (await proxy.ask(CHAT)).wire["choices"][0]["message"]
    assert message == {"role": "assistant", "content": "Sunny.", "reasoning_content": "Hm."}


async def test_anthropics_header_carries_the_key_to_a_protected_engine(tokenizer):
    async with scripted(tokenizer, engine_key="sk-right") as proxy:
        body = request_body(MESSAGES)
        assert (await proxy.send(MESSAGES, body, headers={"x-api-key": "sk-right"})).text == "Hello!"
        refused = await proxy.send(MESSAGES, body, headers={"x-api-key": "sk-wrong"})
    assert refused.error["type"] == "authentication_error"
