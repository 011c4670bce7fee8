"""Trained models, with no script."""

import json

import jsonschema
import pytest

from tests.servers.comparison import ROUTES, Comparison
from tests.servers.examples import CITY, HISTORY, PARIS, TOOLS, json_format, object_of
from tests.servers.models import GRANITE, SMOLLM3
from tests.servers.outcome import Choice

pytestmark = pytest.mark.models(GRANITE, servers=["vllm", "llama.cpp"])

CAPITAL = [{"role": "user", "content": "Tell me about the capital of France."}]


def test_json_costs_what_it_costs_directly_and_streams(compare):
    # The delay keeps the server from merging tokens that the model remembers from the direct request.
    fields = {"messages": CAPITAL, "response_format": json_format(CITY), "max_tokens": 60, "delay": 0.005}
    direct, ours = compare.both(temperature=0, **fields)
    for side in (direct, ours):
        jsonschema.validate(json.loads(side.reply.text), CITY)
    assert ours.reply.ending == "stop" and ours.tokens <= direct.tokens + 6
    assert not compare.stream or ours.text_events >= 8


def test_it_calls_under_auto(compare):
    _, ours = compare.both(tools=TOOLS, temperature=0)
    assert ours.reply == Choice(calls=[PARIS], ending="tool_calls") and len(ours.generations) == 1


def test_it_answers_from_a_result(compare):
    _, ours = compare.both(messages=HISTORY, tools=TOOLS, temperature=0)
    assert "21" in ours.reply.text and ours.reply.ending == "stop"


def test_with_tools_and_a_schema_it_answers_from_a_result(compare):
    schema = object_of(degrees={"type": "integer"})
    ours = compare.ours(messages=HISTORY, tools=TOOLS, response_format=json_format(schema), temperature=0)
    assert (ours.reply.calls, json.loads(ours.reply.text)) == ([], {"degrees": 21})


@pytest.mark.slow
@pytest.mark.models(SMOLLM3, servers=["vllm"])
def test_a_reasoner_reasons_first_and_then_streams_json(server, proxies):
    """Nothing tells the model of the schema. Bound after a blank line, it writes `{` and then spaces without end."""
    messages = [{"role": "system", "content": "Think briefly."}, {"role": "user", "content": "What is 2 + 3?"}]
    schema = object_of(sum={"type": "integer"})
    compare = Comparison(server, proxies(ROUTES[0]), stream=True)
    ours = compare.ours(messages=messages, response_format=json_format(schema), temperature=0, max_tokens=220)
    assert ours.reply.reasoning and json.loads(ours.reply.text) == {"sum": 5}
    assert ours.text_events >= 3
