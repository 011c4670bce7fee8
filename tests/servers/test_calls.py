"""Calls, and `tool_choice`."""

import pytest

from tests.servers.comparison import Comparison
from tests.servers.examples import HISTORY, NO_THINKING, PARIS, THOUGHT, TOOLS, after_thought, written
from tests.servers.models import JSON_CALLER, TAG_CALLER
from tests.servers.outcome import Choice

pytestmark = pytest.mark.models(JSON_CALLER, TAG_CALLER)

TIME = ("get_time", {"city": "Lima"})
NAMED = {"type": "function", "function": {"name": "get_weather"}}
DEMANDS = pytest.mark.parametrize("choice", ["required", NAMED], ids=["required", "named"])


def test_one_call(compare, model):
    reply = compare.same(after_thought(written(model, PARIS)), tools=TOOLS)
    assert reply == Choice("", THOUGHT, [PARIS], "tool_calls")


def test_text_and_then_parallel_calls(compare, model):
    # Without the delay SGLang may merge tokens, and its own parser then loses the text just before a call.
    reply = compare.same(f"I will look.\n{written(model, PARIS, TIME)}", tools=TOOLS, delay=0.005, **NO_THINKING)
    assert reply == Choice("I will look.", "", [PARIS, TIME], "tool_calls")


def test_unicode_in_arguments(compare, model):
    call = ("get_weather", {"city": "Zürich 🦩 東京"})
    assert compare.same(after_thought(written(model, call)), tools=TOOLS).calls == [call]


def test_a_history_with_a_result(compare):
    assert compare.same(after_thought("Sunny."), messages=HISTORY, tools=TOOLS) == Choice("Sunny.", THOUGHT)


def test_none(compare):
    assert compare.same(after_thought("Sunny."), tools=TOOLS, tool_choice="none") == Choice("Sunny.", THOUGHT)


@DEMANDS
def test_a_demanded_call_that_the_model_makes_costs_nothing(compare, model, choice):
    _, ours = compare.both(after_thought(written(model, PARIS)), tools=TOOLS, tool_choice=choice)
    assert (ours.reply.reasoning, ours.reply.calls) == (THOUGHT, [PARIS])
    assert [len(generation.tokens) for generation in ours.generations] == [ours.tokens]


@DEMANDS
def test_a_demanded_call_is_made_by_a_model_that_wants_prose_first(compare, model, choice):
    prose = "I would rather say that it is sunny there, as it mostly is at this time of the year, or so I hear."
    _, ours = compare.both(after_thought(f"{prose}\n{written(model, PARIS)}"), tools=TOOLS, tool_choice=choice)
    assert (ours.reply.reasoning, ours.reply.calls) == (THOUGHT, [PARIS])


def test_a_call_that_the_limit_cuts_off_is_withheld(compare, model):
    whole = written(model, PARIS)
    limit = len(compare.server.vocabulary.encode(whole)) + 14
    long_call = ("get_weather", {"city": "Llanfair " * 20})
    direct, ours = compare.both(written(model, PARIS, long_call), tools=TOOLS, max_tokens=limit, **NO_THINKING)
    assert ours.reply == Choice(calls=[PARIS], ending="length")
    assert ours.tokens == limit == len(direct.generations[0].tokens)


def test_a_call_follows_reasoning_that_the_model_left_open(compare, model):
    _, ours = compare.both(f"<think>\n{THOUGHT}", written(model, PARIS), tools=TOOLS)
    assert ours.reply == Choice("", THOUGHT, [PARIS], "tool_calls")


@pytest.mark.models(JSON_CALLER)
@pytest.mark.parametrize("broken", ['{"city": Paris"}}\n</tool_call>', '{"city": "Par'], ids=["unquoted", "unfinished"])
def test_broken_json_is_generated_again_and_never_completed(compare, model, broken):
    """SGLang's streaming parser would make `{}` of the first, and a call for "Par" of the second."""
    first = f'<tool_call>\n{{"name": "get_weather", "arguments": {broken}'
    direct, ours = compare.both(first, written(model, PARIS), tools=TOOLS, **NO_THINKING)
    # Where the server's grammar binds the first generation, the model cannot write it broken.
    assert ours.reply.calls == (direct.reply.calls if ours.generations[0].constraint else [PARIS])


@pytest.mark.models(JSON_CALLER, servers=["vllm", "vllm-rust", "sglang"])
def test_a_call_to_an_undeclared_tool_reaches_the_agent(compare, model):
    call = ("get_tide", {"city": "Brest"})
    _, ours = compare.both(after_thought(written(model, call)), tools=TOOLS)
    assert ours.reply == Choice("", THOUGHT, [call], "tool_calls")


@pytest.mark.models(JSON_CALLER, modes=["raw"])
def test_harmonys_call_marker_ends_the_turn_where_the_server_would_go_on(server, proxies, route, stream):
    script = (
        '<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{"city": "Paris"}<|call|>'
        "<|start|>assistant<|channel|>final<|message|>The tool says that it is sunny.<|return|>"
    )
    ours = Comparison(server, proxies(route, "--format", "harmony"), stream).ours(script, tools=TOOLS)
    assert ours.reply == Choice(calls=[PARIS], ending="tool_calls")
