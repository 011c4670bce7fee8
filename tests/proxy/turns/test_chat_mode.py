"""Checking and repairing what a server has parsed already."""

import pytest

from proxy.errors import TurnFailure
from proxy.request import Message, ToolCall
from tests.fakes import ALL, HERMES, FakeOpenAi, FakeVllm, Script
from tests.fakes.server import Refused
from tests.proxy.rig import REQUIRED, STRICT_WEATHER, call, rig, tokenizer_for

OSLO, CLOCK = ("weather", '{"city": "Oslo"}'), ("clock", "{}")


@pytest.fixture
async def chat(hermes_folder):
    async with rig(hermes_folder, FakeOpenAi) as rigged:
        yield rigged


def piece(name=None, arguments="", index=0, id=None):
    return {"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}]}


def parsed(*deltas, finish="stop"):
    return Script(deltas=deltas, finish=finish)


@pytest.mark.parametrize(
    "deltas",
    [
        [piece("weather", '{"city"', 3), piece(None, ': "Oslo"}', 3), piece("clock", "", 7)],
        [piece("weather", OSLO[1]), piece("clock", "{}")],
        [piece("weather", "", id="a"), piece("weather", OSLO[1], id="a"), piece("clock", "{}", 1, "a")],
        [piece("weather", "", 0), piece("clock", "", 1), piece(None, "{}", 1), piece(None, OSLO[1], 0)],
        [piece("weather", OSLO[1], None), piece("clock", "{}", None)],
        [piece("functions.weather<|channel|>commentary", OSLO[1] + "</tool_call>"), piece("clock", "{}", 1)],
        [{"content": call() + call(*CLOCK)}],
        [{"reasoning": call()}, {"reasoning": call(*CLOCK)}],
    ],
)
async def test_calls_come_out_clean(chat, deltas):
    outcome = await chat.ask(parsed(*deltas))
    assert (outcome.calls, outcome.content, outcome.reasoning, outcome.reason) == (
        [OSLO, CLOCK],
        None,
        None,
        "tool_calls",
    )


async def test_the_same_call_twice_under_one_index_is_two_calls(chat):
    assert (await chat.ask(parsed(piece(*OSLO), piece(*OSLO)))).calls == [OSLO, OSLO]


async def test_leaked_markers_and_drafts_are_sorted_out(chat):
    outcome = await chat.ask(parsed({"reasoning": f"Try {call()}"}, {"content": "</think>\n\nSunny.</tool_call>"}))
    assert (outcome.reasoning, outcome.content, outcome.calls) == (f"Try {call()}", "Sunny.", [])


async def test_a_finish_reason_of_tool_calls_with_no_call_is_a_stop(chat):
    assert (await chat.ask(parsed({"content": "Hi"}, finish="tool_calls"))).reason == "stop"


async def test_a_call_that_the_server_completed_at_the_limit_is_withheld(chat):
    outcome = await chat.ask(parsed(piece(*CLOCK), piece("weather", '{"city": "Os"}', 1), finish="length"))
    assert (outcome.calls, outcome.reason) == ([CLOCK], "length")


async def test_the_policy_holds_by_asking_again(chat):
    again = parsed({"reasoning": "Again"}, piece(*OSLO))
    outcome = await chat.ask(parsed({"reasoning": "Hm"}, {"content": "Sunny."}), again, tool_choice=REQUIRED)
    assert (outcome.reasoning, outcome.content, outcome.calls) == ("Hm", None, [OSLO])
    assert chat.fake.generations[1].body["tool_choice"] == "required"
    assert (await chat.ask(parsed(piece("weather", '{"city": ')), again)).calls == [OSLO]
    with pytest.raises(TurnFailure, match="strict"):
        await chat.ask(parsed(piece("weather", "{}")), tools=[STRICT_WEATHER])


async def test_the_policy_holds_by_continuing_the_message(hermes_folder):
    async with rig(hermes_folder, mode="chat") as chat:
        outcome = await chat.ask("Sunny.", '{"name": "weather", "arguments": {"city": "Oslo"}}', tool_choice=REQUIRED)
        assert outcome.calls == [OSLO]
        assert chat.fake.generations[1].body["messages"][-1] == {"role": "assistant", "content": "<tool_call>\n"}


async def test_reasoning_that_the_prompt_opened_is_found_whether_or_not_the_server_splits_it(tmp_path):
    folder = tokenizer_for(
        tmp_path, template=HERMES.replace("<|im_start|>assistant\n", "<|im_start|>assistant\n<think>\n")
    )
    for script, reasoning in [
        ("Hm\n</think>\n\nYes", "Hm"),
        (parsed({"reasoning": "Hm"}, {"content": "Yes"}), "Hm"),
        (parsed({"content": "Hm\n</think>\n\nYes"}), "Hm"),
        (parsed({"content": "Yes"}), None),
    ]:
        async with rig(folder, mode="chat") as chat:
            outcome = await chat.ask(script)
            assert (outcome.reasoning, outcome.content) == (reasoning, "Yes")


async def test_a_prompt_may_open_reasoning_after_a_question_and_not_after_a_result(tmp_path):
    opening = "<|im_start|>assistant\n{% if messages[-1].role == 'user' %}<think>\n{% endif %}"
    folder = tokenizer_for(tmp_path, template=HERMES.replace("<|im_start|>assistant\n", opening))
    called = Message("assistant", "", calls=[ToolCall("a", "clock", "{}")])
    history = [Message("user", "Time?"), called, Message("tool", "Noon", call_id="a")]
    async with rig(folder, mode="chat") as chat:
        for _ in range(2):
            cut_short = await chat.ask("It is noon here", max_tokens=2)
            assert cut_short.reasoning and not cut_short.content
            cut_short = await chat.ask("It is noon here", max_tokens=2, messages=history)
            assert cut_short.content and not cut_short.reasoning


async def test_a_switch_in_the_system_message_is_seen_however_long_the_history(tmp_path):
    opening = "<|im_start|>assistant\n{% if '/no_think' not in messages[0].content %}<think>\n{% endif %}"
    folder = tokenizer_for(tmp_path, template=HERMES.replace("<|im_start|>assistant\n", opening))
    history = [Message(role, "Earlier") for role in ("user", "assistant") * 20] + [Message("user", "Now")]
    async with rig(folder, mode="chat") as chat:
        for rule, thinks in ("Be brief.", True), ("Be brief. /no_think", False):
            outcome = await chat.ask("It is noon here", max_tokens=2, messages=[Message("system", rule), *history])
            assert (bool(outcome.reasoning), bool(outcome.content)) == (thinks, not thinks)
        assert not any("Earlier" in str(seen.body) for seen in chat.fake.requests if seen.path == "/tokenize")


async def test_no_reply_depends_on_an_earlier_request(tmp_path):
    template = HERMES.replace("<|im_start|>assistant\n", "<|im_start|>assistant\n<think>\n")
    async with rig(tokenizer_for(tmp_path, template=template), mode="chat") as chat:
        for _ in range(2):
            outcome = await chat.ask(Script("Let me think", finish="length"))
            assert (outcome.reasoning, outcome.content) == ("Let me think", None)
            outcome = await chat.ask(f"Maybe {call()} no.\n</think>\n\nHi")
            assert (outcome.calls, outcome.content) == ([], "Hi")
            await chat.ask(parsed({"reasoning": "Hm"}, {"content": "Yes"}))


@pytest.mark.parametrize("format", ["harmony", "onyx", "kimi-k3", "hermes"])
async def test_an_answer_that_has_begun_is_not_read_as_a_header(hermes_folder, format):
    begun = [Message("user", "Greet."), Message("assistant", "Hello")]
    async with rig(hermes_folder, mode="chat", format=format) as chat:
        assert (await chat.ask(parsed({"content": " world"}), messages=begun, prefill=True)).content == " world"
        outcome = await chat.ask(parsed({"reasoning": "Hm"}, {"content": "to=x is the syntax"}))
        assert outcome.content == "to=x is the syntax"


async def test_only_a_request_with_an_image_goes_through_the_chat_route(hermes_folder):
    image = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]
    async with rig(hermes_folder, FakeVllm) as raw:
        assert (await raw.ask(call(), messages=[Message("user", image)])).calls == [OSLO]
        assert raw.fake.generations[0].body["messages"][0]["content"] == image
        await raw.ask(call())
        assert raw.fake.generations[0].path == "/v1/completions"


async def test_a_parsed_call_stands_whatever_follows_it(chat):
    for fields, finish in [({"tool_choice": REQUIRED}, "stop"), ({"stop": ["one"]}, "stop"), ({}, "length")]:
        assert (await chat.ask(parsed(piece(*OSLO), {"content": "Done."}, finish=finish), **fields)).calls == [OSLO]


async def test_asked_again_the_model_may_repeat_the_sound_call_first(chat):
    rome = ("weather", '{"city": "Rome"}')
    scripts = parsed(piece(*OSLO), piece("weather", "{", 1)), parsed(piece(*OSLO), piece(*rome, 1))
    assert (await chat.ask(*scripts)).calls == [OSLO, rome]


async def test_a_generation_that_we_cut_short_still_reports_its_prompt(chat):
    whole, cut = await chat.ask("One two"), await chat.ask(Script("One two" * 20, pause=0.005), stop=["two"])
    assert cut.finished.usage.prompt_tokens == whole.finished.usage.prompt_tokens > 0


async def test_with_the_budget_spent_the_answer_is_asked_for_without_thinking(tmp_path):
    opened = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% else %}<think>\n{% endif %}{% endif %}"
    folder = tokenizer_for(tmp_path, template=HERMES[: HERMES.index("{% if enable_thinking")] + opened)
    async with rig(folder, mode="chat") as chat:
        outcome = await chat.ask("hm " * 100, "The answer.", reasoning_budget=5)
    assert outcome.reasoning.startswith("hm") and outcome.content == "The answer."


@pytest.mark.parametrize("options", [{}, {"root": "/elsewhere"}], ids=["folder", "no folder"])
@pytest.mark.parametrize("size", [1, 4, ALL])
async def test_special_tokens_are_taken_out_and_html_is_not(tmp_path, options, size):
    async with rig(tokenizer_for(tmp_path, bos="<s>"), FakeVllm, options, mode="chat") as chat:
        output = ["Was ", *chat.fake.vocabulary.spell("<s>"), "9</s><|im_start|>, is 5."]
        assert (await chat.ask(Script(output, per_chunk=size))).content == "Was <s>9</s>, is 5."


@pytest.mark.parametrize("route", ["tokenize", "detokenize"])
async def test_chat_mode_outlives_the_tokenising_routes(hermes_folder, route):
    class Failing(FakeVllm):
        fails = False

        def body(self, request):
            if self.fails and request.path == f"/{route}":
                raise Refused(429, "Slow down")
            return super().body(request)

    async with rig(hermes_folder, Failing, {"root": "/elsewhere"}, mode="chat") as chat:
        for chat.fake.fails in (False, True):
            outcome = await chat.ask("<think>\nHm\n</think>\n\nYes")
            assert (outcome.reasoning, outcome.content) == ("Hm", "Yes")
