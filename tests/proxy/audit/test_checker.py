"""The check that shadow mode and `doctor` share. The same reply has the same faults in every dialect."""

import asyncio
import json
from dataclasses import replace

import pytest

from parsers import FORMATS
from parsers.writing.layout import write_calls
from proxy.audit.checker import Checker, model_for
from proxy.audit.reply_reader import ReplyReader
from proxy.audit.request_reader import read_request
from proxy.backends import Backend
from proxy.settings import Settings
from tests.bodies import CLOCK, WEATHER, request_body
from tests.fakes import FakeVllm
from tests.proxy.audit.wire_replies import wire_reply
from tests.replies import CHAT, MESSAGES, PATHS, RESPONSES
from tests.scripted import call, hermes_tokenizer

PARIS, CALL = ("get_weather", '{"city": "Paris"}'), call("get_weather", city="Paris")
SCHEMA = {"type": "json_schema", "name": "answer", "schema": WEATHER["parameters"]}
JSON_OUTPUT = {
    CHAT: {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
    RESPONSES: {"text": {"format": SCHEMA}},
    MESSAGES: {"output_config": {"format": SCHEMA}},
}
CASES = {
    "prose": ("auto", {"text": "It is sunny.\n\n  Enjoy <b>it</b>!\n", "reasoning": "Easy."}, []),
    "two calls": ("required", {"calls": [PARIS, ("get_time", "{}")]}, []),
    "a marker in code": ("auto", {"text": f"Write `<think>`, or:\n```\n{CALL}\n```"}, []),
    "a draft in reasoning": ("auto", {"reasoning": CALL, "text": "No need."}, []),
    "reasoning in the text": ("auto", {"text": "<think>Hm.</think>Sunny."}, ["leaked_markup"]),
    "only its closer": ("auto", {"text": "Hm.\n</think>\n\nSunny."}, ["leaked_markup"]),
    "a special token": ("auto", {"text": "Sunny.<|im_start|>"}, ["leaked_markup"]),
    "a call in the text": ("auto", {"text": CALL}, ["call_in_text"]),
    "a bare call": ("auto", {"text": '{"name": "get_weather", "arguments": {"city": "Paris"}}'}, ["call_in_text"]),
    "a broken call in the text": ("auto", {"text": CALL.replace("}}", "")}, ["call_in_text"]),
    "another syntax": ("auto", {"text": '[get_weather(city="Paris")]'}, ["call_in_text"]),
    "a call left in reasoning": ("auto", {"reasoning": f"I will look.\n{CALL}"}, ["call_in_text"]),
    "a call in the text, under none": ("none", {"text": CALL}, ["call_in_text"]),
    "no call": ("required", {"text": "Hello."}, ["missing_call"]),
    "the wrong tool": ("get_time", {"calls": [PARIS]}, ["forbidden_call"]),
    "an invented tool": ("auto", {"calls": [("get_news", "{}")]}, ["forbidden_call"]),
    "a wrong type": ("auto", {"calls": [("get_weather", '{"city": 7}')]}, ["invalid_call"]),
    "broken arguments": ("auto", {"calls": [("get_weather", '{"city": "Par')]}, ["invalid_call"]),
    "nothing": ("auto", {"text": "\n"}, ["empty_turn"]),
    "only reasoning": ("auto", {"reasoning": "Hm."}, ["empty_turn"]),
    "fitting JSON": ("json", {"text": '{"city": "<think>"}'}, []),
    "a call in place of JSON": ("json", {"calls": [PARIS]}, []),
    "unfit JSON": ("json", {"text": '{"town": "Paris"}'}, ["invalid_output"]),
    "JSON in a fence": ("json", {"text": '```json\n{"city": "Paris"}\n```'}, ["invalid_output"]),
    "prose at the limit": ("auto", {"text": "It is", "cut_off": True}, []),
    "the limit before a call": ("required", {"reasoning": "Hm", "cut_off": True}, "cut off"),
    "the limit in a call": ("auto", {"calls": [("get_weather", '{"ci')], "cut_off": True}, "cut off"),
    "the limit in JSON": ("json", {"text": '{"ci', "cut_off": True}, "cut off"),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    async def discover():
        async with FakeVllm(hermes_tokenizer(tmp_path_factory.mktemp("tokenizer"))) as fake:
            backend = Backend(Settings(upstream=fake.url), None, lambda: None)
            try:
                return await model_for(backend, None, {})
            finally:
                await backend.close()

    return asyncio.run(discover())


def read(path, content_type, chunks):
    reader = ReplyReader(path, content_type, 2**20)
    for chunk in chunks:
        reader.feed(chunk)
    return reader.close()


async def findings(model, path, body, stream=False, **reply):
    checker = await Checker.of(await read_request(path, body, 0, Settings()), model, Settings())
    return await checker.check(read(path, *wire_reply(path, stream, **reply)))


@pytest.mark.parametrize("name", CASES)
async def test_each_fault_is_found_in_every_dialect(model, name):
    choice, reply, expected = CASES[name]
    for path in PATHS:
        body = request_body(path, tools=[WEATHER, CLOCK], choice=choice.replace("json", "auto"))
        body |= JSON_OUTPUT[path] if choice == "json" else {}
        for stream in (False, True):
            found = await findings(model, path, body, stream, **reply)
            assert (found.kinds, found.is_cut_off) == (([], True) if expected == "cut off" else (expected, False))


@pytest.mark.parametrize("format", [format for format in FORMATS.values() if format.calls], ids=lambda each: each.name)
async def test_every_format_passes_prose_and_finds_its_own_calls(model, format):
    model, body = replace(model, format=format), request_body(CHAT, tools=[WEATHER])
    assert (await findings(model, CHAT, body, text="It is sunny [1], and 2 < 3.")).kinds == []
    written = write_calls(format, [("get_weather", {"city": "Paris"})])
    assert (await findings(model, CHAT, body, text=written)).kinds == ["call_in_text"]


@pytest.mark.parametrize(
    ("fields", "reply", "kinds"),
    [
        ({"parallel_tool_calls": False}, {"calls": [PARIS, PARIS]}, ["forbidden_call"]),
        ({"separate_reasoning": False}, {"text": "<think>Hm.</think>Sunny."}, []),
        ({"separate_reasoning": False, **JSON_OUTPUT[CHAT]}, {"text": f"<think>Hm.</think>{PARIS[1]}"}, []),
        ({"skip_special_tokens": False}, {"text": "Sunny.<|im_end|>"}, []),
    ],
)
async def test_the_requests_own_wishes_are_respected(model, fields, reply, kinds):
    assert (await findings(model, CHAT, request_body(CHAT, tools=[WEATHER], **fields), **reply)).kinds == kinds


async def test_a_tool_in_a_namespace_and_a_custom_one_are_known(model):
    tools = [{"type": "namespace", "name": "sky", "tools": [{"type": "function", **WEATHER}]}]
    tools += [
        {"type": "custom", "name": "count", "format": {"type": "grammar", "syntax": "regex", "definition": r"\d+"}}
    ]
    request = await read_request(RESPONSES, {"input": "Hi", "tools": tools}, 0, Settings())
    output = [{"type": "function_call", "namespace": "sky", "name": "get_weather", "arguments": PARIS[1]}]
    output += [{"type": "custom_tool_call", "name": "count", "input": text} for text in ("12", "twelve")]
    reply = read(RESPONSES, "application/json", [json.dumps({"status": "completed", "output": output}).encode()])
    [fault] = (await Checker(request, model, Settings()).check(reply)).faults
    assert fault.kind == "invalid_call" and "twelve" in fault.detail


async def test_each_choice_is_judged(model):
    choices = [{"index": at, "message": {"content": text}, "finish_reason": "stop"} for at, text in enumerate("A ")]
    reply = read(CHAT, "application/json", [json.dumps({"choices": choices}).encode()])
    checker = Checker(await read_request(CHAT, request_body(CHAT, n=2), 0, Settings()), model, Settings())
    assert [(fault.choice, fault.kind) for fault in (await checker.check(reply)).faults] == [(1, "empty_turn")]


@pytest.mark.parametrize("path", PATHS)
def test_a_stream_reads_the_same_wherever_it_is_cut(path):
    content_type, chunks = wire_reply(path, True, text="Voilà.", reasoning="Hm, well.", calls=[PARIS])
    reply = read(path, content_type, [bytes([byte]) for byte in b"".join(chunks)])
    calls = [{"name": PARIS[0], "arguments": PARIS[1]}]
    assert reply.choice().message() == {"content": "Voilà.", "reasoning_content": "Hm, well.", "tool_calls": calls}
    assert (reply.choice().finish, reply.prompt_tokens, reply.completion_tokens) == ("tool_calls", 11, 7)
