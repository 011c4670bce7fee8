"""One engine output gives one reply, whichever dialect asks and however it is sent."""

import pytest

from tests.bodies import CLOCK, WEATHER
from tests.fakes import ALL, Script
from tests.replies import MESSAGES, PATHS, Reply
from tests.scripted import call, thought

PARIS, OSLO = ("get_weather", {"city": "Paris"}), ("get_weather", {"city": 'Øslo\n"😀"'})
CALL_PARIS, CALL_OSLO = call("get_weather", **PARIS[1]), call("get_weather", **OSLO[1])
CUT_CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Par'

OUTPUTS = {
    "text": ("Sunny, 25 °C.", "stop", Reply("Sunny, 25 °C.", ending="stop")),
    "nothing": ("", "stop", Reply(ending="stop")),
    "reasoning": (thought("Hm.") + "Sunny.", "stop", Reply("Sunny.", "Hm.", ending="stop")),
    "call": (thought("Hm.") + CALL_PARIS, "stop", Reply("", "Hm.", [PARIS], "tool_calls")),
    "calls": (f"Both.\n{CALL_PARIS}\n{CALL_OSLO}", "stop", Reply("Both.", "", [PARIS, OSLO], "tool_calls")),
    "no arguments": (call("get_time"), "stop", Reply(calls=[("get_time", {})], ending="tool_calls")),
    "long integer": (call("get_time", at=10**30), "stop", Reply("", "", [("get_time", {"at": 10**30})], "tool_calls")),
    "half an emoji": (
        call("get_time", at="\ud83d"),
        "stop",
        Reply(calls=[("get_time", {"at": "\ud83d"})], ending="tool_calls"),
    ),
    "cut text": ("Sunny, 2", "length", Reply("Sunny, 2", ending="length")),
    "cut reasoning": ("<think>\nLet me", "length", Reply(reasoning="Let me", ending="length")),
    "cut call": (f"{CALL_OSLO}\n{CUT_CALL}", "length", Reply(calls=[OSLO], ending="length")),
}


@pytest.mark.parametrize(("output", "finish", "expected"), OUTPUTS.values(), ids=OUTPUTS)
async def test_every_dialect_gives_the_same_reply(proxy, output, finish, expected):
    replies = []
    for path in PATHS:
        for stream, per_chunk in [(False, 1), (True, 1), (True, 3), (True, ALL)]:
            proxy.engine.script(Script(output, per_chunk, finish))
            replies.append(await proxy.ask(path, tools=[WEATHER, CLOCK], stream=stream))
    assert replies == [expected] * len(replies)
    assert len({reply.tokens for reply in replies}) == 1
    assert len({generation.prompt for generation in proxy.engine.generations}) == 1
    call_ids = [call_id for reply in replies for call_id in reply.call_ids]
    assert len(set(call_ids)) == len(call_ids)


async def test_a_stop_string_fires_only_in_the_answer(proxy, path, stream):
    stop = {"stop_sequences" if path == MESSAGES else "stop": ["Paris"]}
    proxy.engine.script(thought("Paris?") + "It is Paris, of course.", CALL_PARIS)
    assert await proxy.ask(path, stream=stream, **stop) == Reply("It is ", "Paris?", ending="stop")
    assert (await proxy.ask(path, tools=[WEATHER], stream=stream, **stop)).calls == [PARIS]


async def test_arguments_stream_live_when_the_operator_asks(live_proxy, path):
    live_proxy.engine.script(Script(CALL_OSLO, pause=0.002))
    reply = await live_proxy.ask(path, tools=[WEATHER], stream=True)
    assert reply == Reply(calls=[OSLO], ending="tool_calls")
    assert sum("arguments" in str(event) or "partial_json" in str(event) for event in reply.wire) > 8


async def test_a_live_call_that_is_cut_off_ends_in_an_error(live_proxy, path):
    live_proxy.engine.script(Script(CUT_CALL, finish="length", pause=0.001))
    assert await live_proxy.ask(path, tools=[WEATHER], stream=True) == Reply(ending="error")
    assert await live_proxy.ask(path, tools=[WEATHER], stream=False) == Reply(ending="length")
