"""Reply events become each dialect's stream, and its unstreamed reply."""

import json
import random
from types import SimpleNamespace

import pytest

from engine_adapter.contract import Logprob, ReplyInfo
from engine_adapter.json_text import dumps
from proxy.dialects.writer import join_text_events
from proxy.errors import ApiError
from proxy.reply import Arguments, CallBegan, CallEnded, Content, Finished, Logprobs, Reasoning, Usage
from proxy.request import ToolCall
from tests.bodies import WEATHER, request_body
from tests.proxy.dialects.reading import translate
from tests.replies import CHAT, MESSAGES, PATHS, RESPONSES, Reply, read_body, read_stream

USAGE = Usage(prompt_tokens=30, cached_tokens=16, completion_tokens=9, reasoning_tokens=4)
STOP = Finished("stop", USAGE)
AWKWARD = ["a", " ", "\n\n", "\r", '"', "\\", "%b %d", "å", "😀", "\u2028", "\x00", "data: [DONE]"]


async def writer_for(path, reasoning_key="reasoning", **fields):
    _, make_writer = await translate(path, request_body(path, tools=[WEATHER]) | fields)
    return make_writer(
        SimpleNamespace(
            model="100% model", reasoning_key=reasoning_key, prompt_tokens=30, reply_info=ReplyInfo(), reply_id=None
        )
    )


async def streamed(path, batches, error=None, **fields):
    writer = await writer_for(path, **{"stream": True, "stream_options": {"include_usage": True}, **fields})
    pieces = [
        writer.start(),
        *(writer.write(0, join_text_events(batch)) if batch else writer.keep_alive() for batch in batches),
    ]
    return read_stream(path, b"".join(pieces) + await writer.end(error))


async def unstreamed(path, events, **fields):
    writer = await writer_for(path, **fields)
    return read_body(path, json.loads(dumps(await writer.whole([join_text_events(events)]))))


def call(arguments, name="get_weather", call_id="call_1", live=False):
    middle = [Arguments(character) for character in arguments] if live else []
    return [CallBegan(call_id, name, "" if live else arguments), *middle, CallEnded(ToolCall(call_id, name, arguments))]


def random_turn(rng):
    events, expected = [], Reply(ending=rng.choice(["stop", "length"]))
    for number in range(rng.randrange(7)):
        pieces = rng.choices(AWKWARD, k=rng.randint(1, 4))
        match rng.randrange(3):
            case 0:
                events += map(Content, pieces)
                expected.text += "".join(pieces)
            case 1:
                events += map(Reasoning, pieces)
                expected.reasoning += "".join(pieces)
            case 2:
                arguments = {"city": "".join(pieces), "id": 2**70 + 1}
                events += call(json.dumps(arguments, indent=1), call_id=f"call_{number}", live=rng.random() < 0.5)
                expected.calls.append(("get_weather", arguments))
    if expected.calls and expected.ending == "stop":
        expected.ending = "tool_calls"
    return [*events, Finished(expected.ending, USAGE)], expected


def random_batches(rng, events):
    """An empty batch stands for a keep-alive."""
    while events:
        size = rng.randrange(4)
        yield events[:size]
        events = events[size:]


@pytest.mark.parametrize("path", PATHS)
async def test_any_turn_reads_back_the_same_however_it_is_sent(path):
    for seed in range(60):
        rng = random.Random(seed)
        events, expected = random_turn(rng)
        for reply in [await streamed(path, random_batches(rng, events)), await unstreamed(path, events)]:
            assert (reply, reply.tokens) == (expected, (30, 9)), seed


@pytest.mark.parametrize("path", PATHS)
async def test_a_lone_surrogate_neither_changes_nor_fails_a_reply(path):
    events = [Reasoning("\udc00"), Content("å\ud83d"), *call('{"city": "\ud83d"}'), Finished("tool_calls", USAGE)]
    expected = Reply("å\ud83d", "\udc00", [("get_weather", {"city": "\ud83d"})], "tool_calls")
    assert await streamed(path, [[event] for event in events]) == await unstreamed(path, events) == expected


@pytest.mark.parametrize("path", PATHS)
async def test_a_live_call_that_fails_is_never_closed(path):
    begun = [Content("Let me look."), *call('{"city": "Paris"}', live=True)[:-3]]
    reply = await streamed(path, [begun], ApiError(422, "The call was cut off.", code="invalid_tool_call"))
    assert reply == Reply("Let me look.", ending="error")
    assert (reply.error["code"], reply.error["message"]) == ("invalid_tool_call", "The call was cut off.")


@pytest.mark.parametrize(
    ("path", "usage"),
    [
        (CHAT, {"prompt_tokens_details": {"cached_tokens": 16}, "completion_tokens_details": {"reasoning_tokens": 4}}),
        (RESPONSES, {"total_tokens": 39, "output_tokens_details": {"reasoning_tokens": 4}}),
        (MESSAGES, {"input_tokens": 14, "cache_read_input_tokens": 16}),
    ],
)
async def test_usage_details(path, usage):
    assert (await unstreamed(path, [STOP])).wire["usage"].items() >= usage.items()


async def test_chat_uses_the_one_reasoning_key_that_it_is_given():
    events = [Reasoning("Hm."), STOP]
    chunks = (await streamed(CHAT, [events[:1], events], reasoning_key="reasoning_content")).wire
    assert [chunk["choices"][0]["delta"] for chunk in chunks[1:3]] == [{"reasoning_content": "Hm."}] * 2
    body = (await unstreamed(CHAT, events, reasoning_key="reasoning_content")).wire
    assert body["choices"][0]["message"] == {"role": "assistant", "content": None, "reasoning_content": "Hm."}


async def test_chat_sends_usage_in_a_stream_only_when_asked():
    assert (await streamed(CHAT, [[STOP]], stream_options=None)).tokens is None


async def test_chat_logprobs_ride_with_their_text():
    scores = Logprobs([Logprob("å", -0.5, [("å", -0.5), ("b", float("-inf"))])])
    rivals = [{"token": "å", "logprob": -0.5, "bytes": [195, 165]}, {"token": "b", "logprob": -9999, "bytes": [98]}]
    expected = rivals[0] | {"top_logprobs": rivals}
    chunks = (await streamed(CHAT, [[scores, Content("å")], [scores, STOP]], logprobs=True)).wire
    assert [(c["choices"][0]["delta"], c["choices"][0]["logprobs"]["content"]) for c in chunks[1:3]] == [
        ({"content": "å"}, [expected]),
        ({}, [expected]),
    ]
    body = (await unstreamed(CHAT, [scores, Content("å"), scores, STOP], logprobs=True)).wire
    assert body["choices"][0]["logprobs"]["content"] == [expected] * 2


async def test_chat_counts_calls_for_each_choice_and_the_prompt_once():
    writer = await writer_for(CHAT, n=2, stream=True, stream_options={"include_usage": True})
    ending = Finished("tool_calls", USAGE)
    raw = writer.start() + writer.write(1, [*call("{}"), ending]) + writer.write(0, [*call("{}"), ending])
    reply = read_stream(CHAT, raw + await writer.end(None))
    assert (reply.calls, reply.tokens) == ([("get_weather", {})], (30, 18))


async def test_chat_restores_a_custom_call_where_its_types_allow():
    tools = [{"type": "custom", "custom": {"name": "sql"}}]
    events = [*call('{"input": "SELECT 1"}', "sql"), Finished("tool_calls", USAGE)]
    [made] = (await unstreamed(CHAT, events, tools=tools)).wire["choices"][0]["message"]["tool_calls"]
    assert made == {"id": "call_1", "type": "custom", "custom": {"name": "sql", "input": "SELECT 1"}}
    assert (await streamed(CHAT, [events], tools=tools)).calls == [("sql", {"input": "SELECT 1"})]


@pytest.mark.parametrize("live", [False, True])
async def test_responses_restores_namespaces_and_custom_calls(live):
    tools = [
        {"type": "namespace", "name": "mcp__db__", "description": "", "tools": [{"type": "custom", "name": "sql"}]}
    ]
    events = [*call('{"input": "SELECT\\n1"}', "mcp__db__sql", live=live), Finished("tool_calls", USAGE)]
    [item] = (await streamed(RESPONSES, [[event] for event in events], tools=tools)).wire[-1]["response"]["output"]
    expected = {"type": "custom_tool_call", "namespace": "mcp__db__", "name": "sql", "input": "SELECT\n1"}
    assert item.items() >= expected.items()


async def test_responses_sends_the_whole_sequence_of_events():
    events = (await streamed(RESPONSES, [[Reasoning("Hm."), Content("So."), *call("{}"), STOP]])).wire
    assert " ".join(event["type"].removeprefix("response.") for event in events) == (
        "created in_progress "
        "output_item.added content_part.added reasoning_text.delta reasoning_text.done content_part.done "
        "output_item.done "
        "output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done "
        "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done "
        "completed"
    )


async def test_responses_marks_what_the_limit_cut():
    body = (await unstreamed(RESPONSES, [Reasoning("Hm."), Content("So"), Finished("length", USAGE)])).wire
    assert [item["status"] for item in body["output"]] == ["completed", "incomplete"]
    assert body["incomplete_details"] == {"reason": "max_output_tokens"}


async def test_responses_does_not_repeat_a_hosted_tools_secret():
    body = (await unstreamed(RESPONSES, [STOP], tools=[{"type": "mcp", "authorization": "secret"}])).wire
    assert body["tools"] == []


async def test_messages_names_the_stop_sequence():
    body = (await unstreamed(MESSAGES, [Content("One"), Finished("stop", USAGE, "END")])).wire
    assert (body["stop_reason"], body["stop_sequence"]) == ("stop_sequence", "END")
