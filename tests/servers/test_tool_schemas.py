"""A call is held to its tool's schema wherever the server would hold it, and under `--strict-tools`."""

import pytest

from tests.servers.comparison import Comparison
from tests.servers.examples import NO_THINKING, PARIS, THOUGHT, TOOLS, after_thought, object_of, tool, written
from tests.servers.models import JSON_CALLER, TAG_CALLER
from tests.servers.outcome import Choice

pytestmark = pytest.mark.models(JSON_CALLER, TAG_CALLER)

WEEK = object_of(days={"type": "integer", "minimum": 1, "maximum": 7}, city={"type": "string"})
LOOSE, STRICT = tool("get_forecast", WEEK), tool("get_forecast", WEEK, strict=True)


def forecast(days):
    return "get_forecast", {"days": days, "city": "Paris"}


@pytest.fixture
def with_strict_tools(server, proxies, route, stream):
    return Comparison(server, proxies(route, "--strict-tools"), stream)


def test_a_strict_tool_gets_a_value_within_its_bounds(compare, model):
    _, ours = compare.both(after_thought(written(model, forecast(30))), tools=[STRICT])
    assert ours.reply == Choice("", THOUGHT, [forecast(3)], "tool_calls")


def test_so_does_any_tool_under_the_flag(with_strict_tools, model):
    _, ours = with_strict_tools.both(after_thought(written(model, forecast(30))), tools=[LOOSE])
    assert ours.reply == Choice("", THOUGHT, [forecast(3)], "tool_calls")


def test_with_neither_the_call_ends_as_it_does_directly(compare, model):
    direct, ours = compare.both(after_thought(written(model, forecast(30))), tools=[LOOSE])
    assert ours.reply == direct.reply
    assert ours.reply.calls == [forecast(3 if compare.server.name == "llama.cpp" else 30)]


def test_so_does_a_required_one(compare, model):
    direct, ours = compare.both(after_thought(written(model, forecast(30))), tools=[LOOSE], tool_choice="required")
    assert ours.reply.calls == direct.reply.calls


def test_a_valid_call_is_untouched_and_costs_nothing(compare, model):
    assert compare.same(after_thought(written(model, forecast(5))), tools=[STRICT]).calls == [forecast(5)]


def test_a_required_call_keeps_to_the_bounds_without_reasoning(compare, model):
    _, ours = compare.both(written(model, forecast(30)), tools=[STRICT], tool_choice="required", **NO_THINKING)
    assert ours.reply.calls == [forecast(3)]


def test_a_sound_call_stands_before_one_that_is_generated_again(compare, model):
    _, ours = compare.both(after_thought(written(model, PARIS, forecast(30))), tools=[*TOOLS, STRICT])
    assert ours.reply.calls == [PARIS, forecast(3)]


def test_a_strict_tool_gets_a_member_of_its_enum(compare, model):
    units = tool("set_unit", object_of(unit={"type": "string", "enum": ["celsius", "fahrenheit"]}), strict=True)
    _, ours = compare.both(after_thought(written(model, ("set_unit", {"unit": "centigrade"}))), tools=[units])
    assert ours.reply.calls == [("set_unit", {"unit": "celsius"})]


def test_a_custom_tool_keeps_to_its_lark_grammar(compare, model):
    grammar = {"syntax": "lark", "definition": 'start: "wait " /[1-7]/ " days"'}
    custom = {"type": "custom", "custom": {"name": "plan", "format": {"type": "grammar", "grammar": grammar}}}
    ours = compare.ours(after_thought(written(model, ("plan", {"input": "wait 30 days"}))), tools=[custom])
    assert ours.reply.calls == [("plan", {"input": "wait 3 days"})]
