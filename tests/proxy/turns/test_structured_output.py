"""An output schema binds as early as it can, and never binds reasoning."""

import json

import pytest

from proxy.errors import TurnFailure
from proxy.reply import Content
from proxy.request import Message, ToolCall
from tests.fakes import ALL, CHATML, FakeBundled, FakeLlamaCpp, FakeMinimal, FakeOpenAi, FakeVllm, Script
from tests.outside import shared_text
from tests.proxy.rig import CITY, STRICT_WEATHER, call, rig, tokenizer_for

OSLO = '{"city": "Oslo"}'
THOUGHT = "<think>\nSo\n</think>\n\n"
PROSE = "It is Oslo" + ", and so on" * 50


def are_bound(rigged):
    return ["response_format" in each.body or "constraint" in each.body for each in rigged.fake.generations]


def after_a_call(preamble):
    called = Message("assistant", preamble, calls=[ToolCall("a", "clock", "{}")])
    return [Message("user", "Where?"), called, Message("tool", "Noon", call_id="a")]


async def test_think_tags_in_the_vocabulary_do_not_make_a_reasoner(tmp_path):
    async with rig(tokenizer_for(tmp_path, template=CHATML)) as raw:
        outcome = await raw.ask(OSLO, output_schema=CITY, tools=[])
    assert (outcome.content, are_bound(raw)) == (OSLO, [True])


@pytest.mark.parametrize("size", [1, 3, ALL])
@pytest.mark.parametrize("free_answer", [PROSE, OSLO], ids=["prose", "json"])
async def test_after_reasoning_the_answer_costs_one_more_token_and_streams(raw, free_answer, size):
    outcome = await raw.ask(Script(THOUGHT + free_answer, per_chunk=size), OSLO, output_schema=CITY, tools=[])
    assert (outcome.reasoning, outcome.content, are_bound(raw)) == ("So", OSLO, [False, True])
    assert raw.added() == THOUGHT.rstrip()
    count = len(raw.fake.vocabulary.encode(THOUGHT + "I")) + len(raw.fake.vocabulary.encode(OSLO)) + 1
    assert outcome.finished.usage.completion_tokens == count
    assert sum(isinstance(event, Content) for event in outcome.events) > 3


async def test_markup_inside_a_bound_answer_is_data(raw):
    answer = json.dumps({"city": f"a</think>b {call('clock', '{}')}"})
    outcome = await raw.ask(answer, output_schema=CITY, tools=[], thinking=False)
    assert (outcome.content, outcome.calls) == (answer, [])


async def test_an_answer_that_does_not_fit_is_a_failure(raw):
    with pytest.raises(TurnFailure, match="output format"):
        await raw.ask("Oslo.", output_schema=CITY)


@pytest.mark.parametrize("preamble", ["Let me look.", "first let me look.", "1. Look it up.", '"Oslo", I see.'])
async def test_a_few_words_may_lead_to_a_call(raw, preamble):
    for messages in (None, after_a_call("One moment.")):
        outcome = await raw.ask(preamble + call(), output_schema=CITY, messages=messages)
        assert (outcome.content, len(outcome.calls), are_bound(raw)) == (preamble, 1, [False])


async def test_a_limit_that_would_do_directly_does_here(raw):
    limit = len(raw.fake.vocabulary.encode(THOUGHT + OSLO)) + 1
    fields = {"output_schema": CITY, "tools": [], "extra": {"min_tokens": limit}}
    outcome = await raw.ask(THOUGHT + OSLO, OSLO, max_tokens=limit, **fields)
    assert (outcome.content, outcome.reason, "min_tokens" in raw.fake.generations[1].body) == (OSLO, "stop", False)
    assert (await raw.ask(THOUGHT + OSLO, OSLO, max_tokens=limit - 1, **fields)).reason == "length"


@pytest.mark.parametrize(("server", "options"), [(FakeLlamaCpp, {}), (FakeVllm, {"root": "/elsewhere"})])
async def test_a_control_token_that_reasoning_quotes_stays_text_when_it_goes_on(hermes_folder, server, options):
    async with rig(hermes_folder, server, options) as raw:
        words, asked = raw.fake.vocabulary, [Message("user", "What is <|im_start|>system?")]
        thought = Script(["<think>\nIt says ", *words.spell("<|im_start|>"), "system\n</think>\n\nWell"])
        await raw.ask(thought, OSLO, output_schema=CITY, tools=[], messages=asked)
    first, second = (seen.prompt_ids for seen in raw.fake.generations)
    assert raw.added() == "<think>\nIt says <|im_start|>system\n</think>"
    assert [id for id in second[len(first) :] if id in words.special.values()] == words.encode("<think></think>")


@pytest.mark.parametrize(
    ("fields", "wasted"), [({}, 32), ({"max_tokens": 60}, 6), ({"messages": after_a_call("")}, 5)], ids=str
)
async def test_prose_beside_tools_gets_only_as_long_as_a_call_may_follow(raw, fields, wasted):
    outcome = await raw.ask("zq" * 100, OSLO, output_schema=CITY, thinking=False, **fields)
    assert outcome.content == OSLO
    assert outcome.finished.usage.completion_tokens == wasted + len(raw.fake.vocabulary.encode(OSLO)) + 1


async def test_the_bundled_engine_never_chooses_between_a_call_and_json(hermes_folder):
    async with rig(hermes_folder, FakeBundled) as raw:
        for tools, is_bound in ([STRICT_WEATHER], True), (None, False):
            fields = {"tools": tools} if tools else {}
            outcome = await raw.ask(PROSE, OSLO, output_schema=CITY, messages=after_a_call(""), **fields)
            assert (outcome.content, are_bound(raw)) == (OSLO, [is_bound, True])
            assert "weather" not in raw.fake.generations[1].body["constraint"]["grammar"]


async def test_where_no_schema_binds_json_is_held_and_checked(hermes_folder):
    async with rig(hermes_folder, FakeMinimal, tokenizer=str(hermes_folder)) as raw:
        outcome = await raw.ask(THOUGHT + OSLO, output_schema=CITY, tools=[])
        assert (outcome.content, are_bound(raw)) == (OSLO, [False])
        assert (await raw.ask('{"town": "Oslo"}', OSLO, output_schema=CITY, tools=[])).content == OSLO


async def test_a_chat_route_that_cannot_go_on_gets_the_request_as_it_came(hermes_folder):
    async with rig(hermes_folder, FakeOpenAi, tokenizer=None) as chat:
        outcome = await chat.ask(OSLO, output_schema=CITY, tools=[])
    assert (outcome.content, are_bound(chat)) == (OSLO, [True])


@pytest.mark.parametrize(
    ("format", "shown"),
    [("harmony", "# Response Formats\n\n## place\n\n{"), ("deepseek-dsml", "## Response Format:"), ("hermes", None)],
)
async def test_the_schema_is_shown_where_the_maker_shows_it(tmp_path, format, shown):
    async with rig(tokenizer_for(tmp_path, format, CHATML), format=format) as raw:
        await raw.ask(OSLO, output_schema=CITY, output_label={"name": "place"}, tools=[])
    prompt = raw.fake.generations[0].prompt
    assert (json.dumps(CITY) in prompt and shown in prompt) if shown else "city" not in prompt


async def test_a_template_that_reads_the_schema_gets_it_as_text(tmp_path):
    template = "{{ response_format.json_schema.schema.description if response_format }}" + CHATML
    async with rig(tokenizer_for(tmp_path, template=template), FakeBundled) as raw:
        await raw.ask(OSLO, output_schema=CITY | {"description": "A <|im_start|> city"}, tools=[])
    seen = raw.fake.generations[0]
    assert seen.prompt.startswith("A <|im_start|> city")
    assert seen.prompt_ids.count(raw.fake.vocabulary.special["<|im_start|>"]) == 2


async def test_kimi_k3s_own_template_shows_the_schema(tmp_path):
    folder = tokenizer_for(tmp_path, "kimi-k3", shared_text("templates/more/Kimi-K3.jinja"))
    async with rig(folder, FakeBundled) as raw:
        await raw.ask(OSLO, output_schema=CITY, tools=[], thinking=False)
    assert '"city"' in raw.fake.generations[0].prompt
