"""The tool policy on an engine that gives no help."""

import json

import pytest

import parsers
from parsers.writing.layout import answer_span, reasoning_span, write_calls
from proxy.errors import ApiError, TurnFailure
from proxy.request import Tool, ToolChoice
from tests.fakes import ALL, CHATML, FakeBundled, FakeLlamaCpp, FakeMinimal, FakeVllm, Refusal, Script
from tests.proxy.rig import CLOCK, REQUIRED, STRICT_WEATHER, WEATHER, call, rig, tokenizer_for

OSLO = ("weather", '{"city": "Oslo"}')
CLOCK_CALL = ("clock", "{}")
ENVELOPE = '{"name": "weather", "arguments": {"city": "Oslo"}}'
ONLY_WEATHER = ToolChoice("required", frozenset({"weather"}))


def schema_of(generation):
    return generation.body.get("response_format", {}).get("json_schema", {}).get("schema")


async def test_a_good_call_costs_one_free_generation(raw):
    outcome = await raw.ask("<think>\nSo\n</think>\n\n" + call(), tool_choice=REQUIRED)
    assert (outcome.calls, len(raw.fake.generations), schema_of(raw.fake.generations[0])) == ([OSLO], 1, None)


async def test_a_stop_inside_reasoning_is_continued(raw):
    outcome = await raw.ask("<think>\nI should look", ENVELOPE, tool_choice=REQUIRED, max_tokens=100)
    assert (outcome.reasoning, outcome.calls, outcome.reason) == ("I should look", [OSLO], "tool_calls")
    assert raw.added() == "<think>\nI should look\n</think>\n\n<tool_call>\n"
    first, second = raw.fake.generations
    assert [each["properties"]["name"]["const"] for each in schema_of(second)["anyOf"]] == ["weather", "clock"]
    spent = len(raw.fake.vocabulary.encode("<think>\nI should look")) + 1
    assert (first.body["max_tokens"], second.body["max_tokens"]) == (100, 100 - spent)
    assert outcome.finished.usage.completion_tokens == spent + len(raw.fake.vocabulary.encode(ENVELOPE)) + 1
    assert outcome.finished.usage.prompt_tokens == len(first.prompt_ids)


@pytest.mark.parametrize("size", [1, ALL])
async def test_prose_is_discarded_and_a_named_call_is_begun_through_its_name(raw, size):
    prose = Script("<think>\nEasy\n</think>\n\nIt is sunny" + " and so on" * 50, per_chunk=size)
    outcome = await raw.ask(prose, '{"city": "Oslo"}', tool_choice=ONLY_WEATHER)
    assert (outcome.reasoning, outcome.content, outcome.calls) == ("Easy", None, [OSLO])
    assert raw.added() == '<think>\nEasy\n</think>\n\n<tool_call>\n{"name": "weather", "arguments":'
    assert '"clock"' in raw.fake.generations[0].prompt
    assert outcome.finished.usage.completion_tokens < 30
    assert (outcome.report.dropped, outcome.report.recoveries) == ({"prose": 1}, {"missing_call": 1})


@pytest.mark.parametrize("format", [f for f in parsers.FORMATS.values() if f.calls], ids=lambda format: format.name)
@pytest.mark.parametrize("choice", [REQUIRED, ONLY_WEATHER], ids=["required", "named"])
async def test_every_format_recovers_from_prose(tmp_path, format, choice):
    span, answer = reasoning_span(format), answer_span(format)
    thought = span.opener + "Hm" + span.closer if span else ""
    target = thought + (answer.opener + answer.closer) * format.always_answers
    target += write_calls(format, [("weather", {"city": "Oslo"})])
    folder = tokenizer_for(tmp_path, format.name, CHATML)
    async with rig(folder, FakeMinimal, format=format.name, tokenizer=str(folder)) as raw:

        def go_on(seen):
            assert target.startswith(raw.added())
            return target.removeprefix(raw.added())

        outcome = await raw.ask(thought + answer.opener + "Sunny, I guess.", go_on, tool_choice=choice)
    assert (outcome.reasoning, outcome.content) == ("Hm" if span else None, None)
    assert [(name, json.loads(arguments)) for name, arguments in outcome.calls] == [("weather", {"city": "Oslo"})]


async def test_a_model_that_never_complies_fails_after_a_bounded_number_of_tries(raw):
    with pytest.raises(TurnFailure) as raised:
        await raw.ask("No.", tool_choice=REQUIRED)
    assert (raised.value.code, len(raw.fake.generations), raw.sent) == ("required_tool_call_missing", 3, [])


async def test_the_limit_comes_before_a_failure(raw):
    outcome = await raw.ask("No.", tool_choice=REQUIRED, max_tokens=1)
    assert (outcome.reason, outcome.content, len(raw.fake.generations)) == ("length", None, 1)


async def test_reasoning_is_closed_in_time_for_a_required_call(raw):
    outcome = await raw.ask("<think>\n" + "hm " * 200, ENVELOPE, tool_choice=REQUIRED, max_tokens=200)
    assert (outcome.calls, outcome.finished.usage.reasoning_tokens) == ([OSLO], 150)
    assert raw.added() == f"<think>\n{outcome.reasoning}\n</think>\n\n<tool_call>\n"


async def test_a_requests_own_budget_closes_reasoning(raw):
    outcome = await raw.ask("<think>\n" + "hm " * 200, "Sunny.", reasoning_budget=10)
    assert (outcome.content, outcome.reason, outcome.finished.usage.reasoning_tokens) == ("Sunny.", "stop", 10)
    assert raw.added().endswith("\n</think>\n\n")


async def test_a_damaged_call_is_generated_again_in_its_place(raw):
    broken, rome = call(arguments='{"city": "Oslo"'), call(arguments='{"city": "Rome"}')
    output = f"Here.\n{call('clock', '{}')}\n{broken}\n{rome}"
    outcome = await raw.ask(output, ENVELOPE)
    assert outcome.calls == [("clock", "{}"), OSLO, ("weather", '{"city": "Rome"}')]
    assert outcome.content == "Here."
    assert raw.added() == f"Here.\n{call('clock', '{}')}\n<tool_call>\n"


async def test_a_call_damaged_twice_fails_with_its_text(raw):
    with pytest.raises(TurnFailure, match="not even JSON") as raised:
        await raw.ask("<tool_call>\nnot even JSON\n</tool_call>", "nor this")
    assert (raised.value.code, len(raw.fake.generations)) == ("invalid_tool_call", 2)


async def test_a_damaged_call_does_not_fail_a_turn_that_has_another(raw):
    outcome = await raw.ask(call() + "<tool_call>\n{broken\n</tool_call>", ENVELOPE)
    assert (outcome.calls, outcome.reason) == ([OSLO], "tool_calls")


@pytest.mark.parametrize(
    ("output", "fields"),
    [
        (call("clock", "{}"), {"tool_choice": ONLY_WEATHER}),
        (call("clock", "{}"), {"tool_choice": ToolChoice("auto", frozenset({"weather"}))}),
        (call("unheard_of", "{}"), {"tool_choice": REQUIRED, "tools": [WEATHER]}),
        (call(arguments='{"town": "Oslo"}'), {"tools": [STRICT_WEATHER]}),
        ("<think>\nSo\n" + call("clock", "{}"), {"tool_choice": ONLY_WEATHER}),
    ],
)
async def test_a_forbidden_call_never_reaches_the_client(raw, output, fields):
    assert (await raw.ask(output, '{"city": "Oslo"}', **fields)).calls == [OSLO]
    assert raw.added().count("<think>") == raw.added().count("</think>")
    with pytest.raises(TurnFailure) as raised:
        await raw.ask(output, "oops", **fields)
    assert raised.value.code == "invalid_tool_call"
    assert parsers.collect(raw.sent)["content"] is None


async def test_plain_auto_delivers_what_the_agent_can_correct(raw):
    outcome = await raw.ask(call("unheard_of", "{}") + call(arguments='{"town": "Oslo"}'))
    assert [name for name, _ in outcome.calls] == ["unheard_of", "weather"]


async def test_none_gives_neither_calls_nor_markup(raw):
    outcome = await raw.ask(f"Well.\n{call()}<tool_call>\n{{broken", tool_choice=ToolChoice("none"))
    assert (outcome.content, outcome.calls, outcome.reason) == ("Well.", [], "stop")
    assert "weather" not in raw.fake.generations[0].prompt


async def test_under_none_the_bundled_engine_gets_words_out_of_a_model_that_only_calls(hermes_folder):
    async with rig(hermes_folder, FakeBundled) as raw:
        outcome = await raw.ask(call(), "Sunny.", tool_choice=ToolChoice("none"))
        assert (outcome.content, raw.added(), "constraint" in raw.fake.generations[1].body) == ("Sunny.", "", True)


async def test_without_parallel_calls_only_the_first_is_sent(raw):
    outcome = await raw.ask(call() + call("clock", "{}"), tool_choice=ToolChoice(parallel=False))
    assert (outcome.calls, outcome.report.dropped) == ([OSLO], {"extra_call": 1})


async def test_one_failed_choice_fails_the_request(raw):
    with pytest.raises(TurnFailure):
        await raw.ask_all(call(), "No.", n=2, tool_choice=REQUIRED)


async def test_a_server_without_ids_is_continued_from_text(hermes_folder):
    async with rig(hermes_folder, FakeLlamaCpp) as raw:
        outcome = await raw.ask("<think>\nA 🦩", '{"city": "Oslo"}', tool_choice=ONLY_WEATHER)
        assert (outcome.reasoning, outcome.calls) == ("A 🦩", [OSLO])
        assert raw.added().startswith("<think>\nA 🦩\n</think>\n\n<tool_call>")


async def test_the_bundled_engine_gets_an_outline_of_the_permitted_calls(hermes_folder):
    async with rig(hermes_folder, FakeBundled) as raw:
        for choice, names in (ToolChoice(), ["weather", "clock"]), (ONLY_WEATHER, ["weather"]):
            await raw.ask(call(), tool_choice=choice)
            openers = [part["opener"] for part in raw.fake.generations[0].body["outline"]["parts"]]
            assert openers == [f'<tool_call>\n{{"name": "{name}", "arguments": {{' for name in names]
        await raw.ask("Well.", tool_choice=ToolChoice("none"))
        assert "outline" not in raw.fake.generations[0].body


async def test_the_bundled_engine_is_asked_for_a_constraint_only_where_one_is_needed(hermes_folder):
    async with rig(hermes_folder, FakeBundled) as raw:
        await raw.ask(call())
        assert raw.fake.generations[0].body.get("constraint") is None
        await raw.ask(call(), tool_choice=ONLY_WEATHER, max_tokens=400)
        constraint, encode = raw.fake.generations[0].body["constraint"], raw.fake.vocabulary.encode
        assert (constraint["phase"], constraint["budget"]) == ("undecided", 300)
        assert encode("<think>") in constraint["openers"] and encode("</think>") in constraint["closers"]
        assert "weather" in constraint["grammar"] and "clock" not in constraint["grammar"]
        assert (await raw.ask(call() + "\n\nThe", tool_choice=REQUIRED)).content is None
        await raw.ask(call(), tools=[STRICT_WEATHER], thinking=False)
        assert raw.fake.generations[0].body["constraint"]["phase"] == "grammar"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": ToolChoice("required", frozenset({"absent"}))}, "tool_choice"),
        ({"tool_choice": REQUIRED, "tools": []}, "tool_choice"),
        ({"tools": [CLOCK, CLOCK]}, "tools"),
        ({"tools": [Tool("a", parameters={"type": "text"})]}, "tools"),
        ({"tools": [Tool("a", parameters={"properties": {"a": {"items": {"type": 5}}}})]}, "tools"),
        ({"tools": [Tool("a", parameters={"properties": ["a"]})]}, "tools"),
        ({"tools": [Tool("a", parameters={"required": "a"})]}, "tools"),
        ({"tools": [Tool("a", parameters={"$ref": "#/nowhere"}, strict=True)]}, "tools"),
        ({"tools": [Tool("a", parameters={"$ref": "https://example.invalid/a"}, strict=True)]}, "tools"),
        ({"output_schema": {"required": True}}, "response_format"),
        ({"template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"n": 1000}, "n"),
    ],
)
async def test_a_bad_request_is_refused_by_field(raw, fields, param):
    with pytest.raises(ApiError) as raised:
        await raw.ask("Hi", **fields)
    assert (raised.value.status, raised.value.param, raw.fake.generations) == (400, param, [])


async def test_schemas_of_other_drafts_and_with_look_arounds_are_enforced(raw):
    properties = {"at": {"items": [{"type": "integer"}]}, "code": {"pattern": "^(?!x)"}}
    tools = [Tool("weather", parameters={"type": "object", "properties": properties}, strict=True)]
    assert (await raw.ask(call(arguments='{"at": [1], "code": "\\ud83d"}'), tools=tools)).calls
    for arguments in ('{"at": [[]]}', '{"code": "x1"}'):
        with pytest.raises(TurnFailure):
            await raw.ask(call(arguments=arguments), tools=tools)


async def test_a_repair_never_repeats_a_call_that_stands(raw):
    outcome = await raw.ask(call(*CLOCK_CALL) + call() + call(*CLOCK_CALL), '{"city":"Oslo"}', tool_choice=ONLY_WEATHER)
    assert outcome.calls == [OSLO]
    outcome = await raw.ask(call(*CLOCK_CALL) * 2, '{"city": "Oslo"}', tool_choice=ONLY_WEATHER)
    assert outcome.calls == [OSLO]


async def test_a_repair_that_the_engine_refuses_leaves_the_sound_calls(raw):
    assert (await raw.ask("<tool_call>{oops</tool_call>" + call(), Refusal(503))).calls == [OSLO]
    with pytest.raises(ApiError, match="Refused"):
        await raw.ask("<tool_call>{oops</tool_call>", Refusal(503))


async def test_a_stop_string_does_not_excuse_a_damaged_call(raw):
    with pytest.raises(TurnFailure):
        await raw.ask("<tool_call>{oops</tool_call> END", "oops", stop=["END"])


async def test_a_dropped_control_token_does_not_shift_a_continuation(raw):
    await raw.ask("Look<|im_start|> at this.\n<tool_call>{oops</tool_call>", ENVELOPE)
    assert raw.added().endswith(" at this.\n<tool_call>\n")


async def test_a_damaged_call_after_the_budget_is_generated_again(raw):
    scripts = "<think>\n" + "hm " * 50, "<tool_call>{oops</tool_call>" + call(*CLOCK_CALL), ENVELOPE
    assert (await raw.ask(*scripts, reasoning_budget=5)).calls == [OSLO, CLOCK_CALL]


class IdlessVllm(FakeMinimal):
    def frame(self, event):
        for choice in event.get("choices", ()) if isinstance(event, dict) else ():
            choice.pop("token_ids", None)
        return super().frame(event)


@pytest.mark.parametrize("size", [1, 3, ALL])
async def test_without_ids_a_budget_does_not_depend_on_the_size_of_a_step(hermes_folder, size):
    async with rig(hermes_folder, IdlessVllm, tokenizer=str(hermes_folder)) as raw:
        thought = Script("<think>\n" + "zq" * 200, per_chunk=size)
        outcome = await raw.ask(thought, ENVELOPE, tool_choice=REQUIRED, max_tokens=200)
        assert (outcome.calls, raw.fake.generations[1].body["max_tokens"]) == ([OSLO], 50)


async def test_a_schema_that_expands_without_bound_is_refused(raw):
    definitions = {f"d{at}": {"allOf": [{"$ref": f"#/$defs/d{at + 1}"}] * 2} for at in range(30)} | {"d30": {}}
    with pytest.raises(ApiError, match="expand"):
        await raw.ask("", output_schema={"$ref": "#/$defs/d0", "$defs": definitions})


@pytest.mark.parametrize("choice", [ToolChoice(), REQUIRED], ids=["auto", "required"])
@pytest.mark.parametrize("server", [FakeBundled, FakeVllm])
async def test_a_sloppy_schema_is_no_fault_unless_it_is_enforced(hermes_folder, server, choice):
    city = {"type": "string", "description": None, "required": True, "pattern": r"^[\w-.]+$"}
    schema = {
        "properties": {
            "city": city,
            "days": {"maximum": 10**30, "exclusiveMaximum": True},
            "at": {"$ref": "#/nowhere"},
        },
        "required": None,
    }
    async with rig(hermes_folder, server) as raw:
        assert (await raw.ask(call(), tools=[Tool("weather", parameters=schema)], tool_choice=choice)).calls


async def test_an_answer_is_judged_as_a_stop_string_leaves_it(raw):
    fields = {"output_schema": {"type": "object"}, "stop": ["END"]}
    assert (await raw.ask('{"a": 1}END and more', **fields)).content == '{"a": 1}'
    with pytest.raises(TurnFailure, match="output format"):
        await raw.ask('{"a": "x END y"}', **fields)
