"""A JSON answer costs what it costs directly, and streams."""

import json

import jsonschema
import pytest

from tests.servers.examples import (
    CITY,
    HISTORY,
    NO_THINKING,
    PARIS,
    THOUGHT,
    TOOLS,
    after_thought,
    json_format,
    written,
)
from tests.servers.models import JSON_CALLER, TAG_CALLER
from tests.servers.outcome import Choice

pytestmark = pytest.mark.models(JSON_CALLER, TAG_CALLER)

FORMAT = json_format(CITY)
ANSWER = {"city": "Paris, on the Seine, in the north of France", "population": 2100000}
PROSE = "Well, as you may know, that would be Paris, which lies on the Seine and has long been the seat of power."
SPARE_TOKENS = 6
PACE = 0.005


def answer_of(outcome):
    assert (outcome.reply.calls, outcome.reply.ending) == ([], "stop")
    answer = json.loads(outcome.reply.text)
    jsonschema.validate(answer, CITY)
    return answer


def has_streamed(compare, outcome):
    return not compare.stream or outcome.text_events >= 3


def test_with_thinking_off_the_schema_binds_from_the_first_token(compare):
    direct, ours = compare.both(PROSE, response_format=FORMAT, delay=PACE, **NO_THINKING)
    assert answer_of(ours) and has_streamed(compare, ours)
    assert [bool(generation.constraint) for generation in ours.generations] == [True]
    assert ours.tokens <= direct.tokens + SPARE_TOKENS


def test_a_model_reasons_and_then_streams_json(compare):
    direct, ours = compare.both(after_thought(json.dumps(ANSWER)), response_format=FORMAT, delay=PACE)
    assert (ours.reply.reasoning, answer_of(ours)) == (THOUGHT, ANSWER) and has_streamed(compare, ours)
    assert ours.tokens <= direct.tokens + SPARE_TOKENS


def test_prose_after_reasoning_is_stopped_at_once(compare):
    script = after_thought(f"Well, it is {json.dumps(ANSWER)} {PROSE * 5}")
    direct, ours = compare.both(script, response_format=FORMAT, delay=PACE)
    assert ours.reply.reasoning == THOUGHT and answer_of(ours) and has_streamed(compare, ours)
    assert ours.tokens <= direct.tokens + SPARE_TOKENS
    assert len(ours.generations[0].tokens) < 100


def test_json_that_breaks_the_schema_is_never_the_answer(compare):
    script = after_thought('{"city": "Paris", "population": "2 million"}')
    _, ours = compare.both(script, response_format=FORMAT)
    assert answer_of(ours)["city"] == "Paris"


def test_any_object_will_do_for_json_object(compare):
    _, ours = compare.both(after_thought(f"Here: {json.dumps(ANSWER)}"), response_format={"type": "json_object"})
    assert isinstance(json.loads(ours.reply.text), dict)


@pytest.mark.models(JSON_CALLER)
@pytest.mark.parametrize("script", [PROSE, json.dumps(ANSWER)], ids=["prose", "json"])
def test_a_model_that_skips_thinking_still_answers(compare, script):
    """With a reasoning parser, vLLM binds a schema only after `</think>`."""
    _, ours = compare.both(script, response_format=FORMAT, delay=PACE)
    assert answer_of(ours) and ours.reply.reasoning == "" and has_streamed(compare, ours)


@pytest.mark.parametrize("wanted", [PROSE, json.dumps(ANSWER)], ids=["prose", "json"])
def test_with_tools_a_model_that_wants_to_answer_does(compare, wanted):
    ours = compare.ours(after_thought(wanted), messages=HISTORY, tools=TOOLS, response_format=FORMAT, delay=PACE)
    assert answer_of(ours) and ours.reply.reasoning == THOUGHT and has_streamed(compare, ours)


def test_with_tools_a_model_that_wants_to_call_does(compare, model):
    ours = compare.ours(after_thought(written(model, PARIS)), tools=TOOLS, response_format=FORMAT)
    assert ours.reply == Choice("", THOUGHT, [PARIS], "tool_calls")
