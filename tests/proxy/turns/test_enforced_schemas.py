"""A tool that is not strict has its schema enforced only where that is asked for, and never loses its call for it."""

import pytest

from proxy.errors import TurnFailure
from proxy.reply import Arguments
from proxy.request import Tool
from tests.fakes import FakeBundled, FakeLlamaCpp, Refusal
from tests.proxy.rig import CLOCK, STRICT_WEATHER, call, rig

WEEK = {"type": "object", "properties": {"days": {"type": "integer", "maximum": 7}}}
TOOLS = [Tool("forecast", parameters=WEEK), CLOCK]
MONTH, DAYS = '{"days": 30}', '{"days": 3}'


@pytest.fixture
async def strict(hermes_folder):
    async with rig(hermes_folder, strict_tools=True) as rigged:
        yield rigged


async def test_by_default_the_agent_sees_the_fault(raw):
    outcome = await raw.ask(call("forecast", MONTH), tools=TOOLS)
    assert (outcome.calls, len(raw.fake.generations)) == ([("forecast", MONTH)], 1)


async def test_a_bad_call_is_written_again_from_after_its_name_and_keeps_its_place(strict):
    outcome = await strict.ask(call("forecast", MONTH) + call("clock", "{}"), DAYS, tools=TOOLS)
    assert (outcome.calls, outcome.report.recoveries) == ([("forecast", DAYS), ("clock", "{}")], {"broken_schema": 1})
    assert strict.added() == '<tool_call>\n{"name": "forecast", "arguments":'


@pytest.mark.parametrize("second", [MONTH, "oops", Refusal(400), Refusal(503)], ids=str)
async def test_it_is_delivered_as_first_written_if_that_fails(strict, second):
    outcome = await strict.ask(call("forecast", '{"days": 31}') + call("clock", "{}"), second, tools=TOOLS)
    assert (outcome.calls, outcome.reason) == ([("forecast", '{"days": 31}'), ("clock", "{}")], "tool_calls")


@pytest.mark.parametrize("spare", [0, 2])
async def test_or_if_the_tokens_run_out(strict, spare):
    limit = len(strict.fake.vocabulary.encode(call("forecast", MONTH))) + 1 + spare
    outcome = await strict.ask(call("forecast", MONTH), DAYS, tools=TOOLS, max_tokens=limit)
    assert (outcome.calls, outcome.reason) == ([("forecast", MONTH)], "tool_calls")
    assert outcome.finished.usage.completion_tokens == limit


async def test_a_schema_that_does_not_compile_holds_nothing(strict):
    tools = [Tool("forecast", parameters=WEEK | {"$ref": "#/nowhere"})]
    outcome = await strict.ask(call("forecast", MONTH), tools=tools)
    assert (outcome.calls, len(strict.fake.generations)) == ([("forecast", MONTH)], 1)


async def test_a_server_that_refuses_our_constraint_is_asked_without_it(raw):
    scripts = call(arguments="{}"), Refusal(400), '{"city": "Oslo"}}\n</tool_call>'
    assert (await raw.ask(*scripts, tools=[STRICT_WEATHER])).calls == [("weather", '{"city": "Oslo"}')]
    assert ["response_format" in seen.body for seen in raw.fake.generations] == [False, True, False]
    with pytest.raises(TurnFailure):
        await raw.ask(*scripts[:2], "{}}", tools=[STRICT_WEATHER])


@pytest.mark.parametrize("flag", [False, True])
async def test_only_the_flag_keeps_live_arguments_back(hermes_folder, flag):
    async with rig(hermes_folder, FakeLlamaCpp, stream_arguments=True, strict_tools=flag) as raw:
        outcome = await raw.ask(call("forecast", MONTH), DAYS, tools=TOOLS, stream=True)
    assert any(isinstance(event, Arguments) for event in outcome.events) != flag
    assert outcome.calls == [("forecast", DAYS if flag else MONTH)]


async def test_one_strict_tool_does_not_bind_the_others_on_the_bundled_engine(hermes_folder):
    async with rig(hermes_folder, FakeBundled) as raw:
        await raw.ask("Hi", tools=[STRICT_WEATHER, *TOOLS])
    grammar = raw.fake.generations[0].body["constraint"]["grammar"]
    assert "city" in grammar and "forecast" in grammar and "days" not in grammar
