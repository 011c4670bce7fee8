"""A turn ends where the model's own syntax says, and never as an empty success that one more try would fill."""

import json

import pytest

from proxy.errors import ApiError
from proxy.request import Message, ToolChoice
from tests.fakes import ALL, CHATML, HERMES, FakeLlamaCpp, FakeMinimal, FakeOpenAi, FakeVllm, Refusal, Script
from tests.proxy.rig import REQUIRED, call, rig, tokenizer_for

OSLO = ("weather", '{"city": "Oslo"}')


@pytest.mark.parametrize("server", [FakeVllm, FakeLlamaCpp])
async def test_a_turn_that_stops_inside_reasoning_has_it_closed_and_goes_on(hermes_folder, server):
    async with rig(hermes_folder, server) as raw:
        outcome = await raw.ask("<think>\nI should look", call())
    assert (outcome.reasoning, outcome.calls) == ("I should look", [OSLO])
    assert (raw.added(), outcome.report.recoveries) == (
        "<think>\nI should look\n</think>\n\n",
        {"unclosed_reasoning": 1},
    )


async def test_it_goes_on_only_once_and_only_with_tokens_left(raw):
    outcome = await raw.ask("<think>\nHm")
    assert (outcome.reasoning, outcome.reason, len(raw.fake.generations)) == ("Hm", "stop", 2)
    outcome = await raw.ask("<think>\nHm", max_tokens=len(raw.fake.vocabulary.encode("<think>\nHm")) + 1)
    assert (outcome.reason, len(raw.fake.generations)) == ("length", 1)


async def test_a_call_left_in_reasoning_needs_no_more(raw):
    assert ((await raw.ask("<think>\nSo\n" + call())).calls, len(raw.fake.generations)) == ([OSLO], 1)


@pytest.mark.parametrize("status", [400, 422, 500])
async def test_a_server_that_cannot_go_on_leaves_the_reply_as_it_was(hermes_folder, status):
    async with rig(hermes_folder, FakeOpenAi) as chat:
        outcome = await chat.ask(Script(deltas=[{"reasoning": "Hm"}]), Refusal(status))
    assert (outcome.reasoning, outcome.reason) == ("Hm", "stop")


@pytest.mark.parametrize("fault", ["end", "error"])
async def test_a_stream_that_breaks_while_it_goes_on_is_an_error(raw, fault):
    with pytest.raises(ApiError) as raised:
        await raw.ask("<think>\nHm", Script(call() + call()[:30], fault=fault))
    assert raised.value.status >= 500


async def test_an_answer_is_not_asked_for_twice(hermes_folder):
    async with rig(hermes_folder, FakeOpenAi) as chat:
        outcome = await chat.ask(Script(deltas=[{"reasoning": "Hm"}, {"content": "Sunny."}, {"reasoning": "So"}]))
    assert (outcome.content, len(chat.fake.generations)) == ("Sunny.", 1)


@pytest.mark.parametrize("size", [1, 5, ALL])
@pytest.mark.parametrize(
    ("server", "options", "mode"), [(FakeVllm, {}, "raw"), (FakeMinimal, {"ids": False}, "raw"), (FakeVllm, {}, "chat")]
)
async def test_harmonys_call_marker_ends_the_turn_whatever_the_checkpoint_says(tmp_path, server, options, mode, size):
    folder = tokenizer_for(tmp_path, "harmony", CHATML)
    made = '<|channel|>commentary to=functions.weather<|message|>{"city": "Oslo"}<|call|>'
    invented = "<|start|>functions.weather to=assistant<|channel|>commentary<|message|>Sunny<|end|>"
    async with rig(folder, server, options, format="harmony", mode=mode, tokenizer=str(folder)) as rigged:
        outcome = await rigged.ask(Script(made + invented, per_chunk=size))
    assert (outcome.calls, outcome.content, outcome.reason) == ([OSLO], None, "tool_calls")
    assert outcome.finished.usage.completion_tokens == len(rigged.fake.vocabulary.encode(made))


async def test_a_thought_that_the_template_begins_is_open_for_every_purpose(tmp_path):
    template = HERMES[: HERMES.index("{% if enable_thinking")] + "<think>\nOkay, {% endif %}"
    async with rig(tokenizer_for(tmp_path, template=template)) as raw:
        begun = [Message("user", "Greet."), Message("assistant", "Hello")]
        outcome = await raw.ask(" world", messages=begun, prefill=True)
        assert (outcome.reasoning, outcome.content) == (None, " world")
        await raw.ask("so", '{"name": "clock", "arguments": {}}', tool_choice=REQUIRED)
        assert raw.added() == "so\n</think>\n\n<tool_call>\n"


async def test_bare_json_is_a_call_only_where_a_call_may_be_meant(raw):
    bare = '{"name": "weather", "arguments": {"city": "Oslo"}}'
    assert (await raw.ask(bare)).calls == [("weather", '{"city": "Oslo"}')]
    begun = [Message("user", "Show one."), Message("assistant", "Here: ")]
    for fields in (
        {"output_schema": {"type": "object"}},
        {"tool_choice": ToolChoice("none")},
        {"messages": begun, "prefill": True},
    ):
        outcome = await raw.ask(bare, **fields)
        assert (outcome.content, outcome.calls) == (bare, []), fields


@pytest.mark.parametrize("quote", [str, json.dumps, lambda text: json.dumps(json.dumps(json.loads(text), indent=2))])
async def test_json_that_the_model_was_given_is_not_run_when_it_repeats_it(raw, quote):
    bare = '{"name": "weather", "arguments": {"city": "Oslo"}}'
    fenced, asked = f"```json\n{bare}\n```", [Message("user", f"Pretty-print this: {quote(bare)}")]
    outcome = await raw.ask(fenced, messages=asked)
    assert (outcome.content, outcome.calls) == (fenced, [])
    assert (await raw.ask(call(), messages=asked)).calls
    assert (await raw.ask(fenced, messages=[Message("user", quote(bare.replace("weather", "other")))])).calls
