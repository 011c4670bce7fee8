"""Prompts are rendered here only where that has been seen to give the server's own ids."""

import datetime
import random

import pytest

from proxy.prompting import checked_renderer
from proxy.request import Message, ToolCall
from tests.fakes import FakeVllm
from tests.proxy.rig import CLOCK, WEATHER, rig, tokenizer_for

ASK = Message("user", "Weather in Oslo?")


class FakeVllmWithEdits(FakeVllm):
    """A server whose prompt is not quite that of the model's files."""

    edit = staticmethod(lambda prompt, body: prompt)

    def render(self, body, tools):
        return self.edit(super().render(body, tools), body)


@pytest.fixture
async def proxy(tmp_path, monkeypatch):
    monkeypatch.setattr(checked_renderer, "MIN_LOCAL_BYTES", 0)
    async with rig(tokenizer_for(tmp_path), FakeVllmWithEdits) as proxy:
        await proxy.ask("Hi")
        yield proxy


async def rendered(proxy, **fields):
    """The bodies that the server was asked to render for one request."""
    proxy.fake.requests.clear()
    await proxy.ask("Hi", **fields)
    return [seen.body for seen in proxy.fake.requests if seen.path == "/tokenize"]


async def checks(proxy, tools=(WEATHER, CLOCK), **fields):
    """How often the server rendered the whole request. An excerpt has only the first tool."""
    return sum(len(body["tools"]) == len(tools) for body in await rendered(proxy, tools=tools, **fields))


def step(result="Sunny.", arguments='{"city": "Oslo"}'):
    return [Message("assistant", calls=[ToolCall("a", "weather", arguments)]), Message("tool", result, call_id="a")]


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [CLOCK, WEATHER]},
        {"template_kwargs": {"style": "terse"}},
        {"thinking": False},
        {"messages": [Message("system", "Be brief."), ASK]},
        {"messages": [ASK, *step()]},
        {"messages": [Message("user", " Weather in Oslo? ")]},
        {"messages": [Message("user", "Weather in <tool_call>")]},
    ],
)
async def test_what_is_new_is_checked_once(proxy, fields):
    assert [await checks(proxy), await checks(proxy, **fields), await checks(proxy, **fields)] == [0, 1, 0]
    rendered_here = proxy.fake.generations[0].prompt_ids
    async with rig(proxy.fake.vocabulary.folder, render="server") as plain:
        await plain.ask("Hi")
        assert await checks(plain, **fields) == 1
        assert plain.fake.generations[0].prompt_ids == rendered_here


async def test_the_server_renders_only_the_new_messages_of_a_next_turn(proxy):
    history = [Message("system", "Be brief."), ASK, *(each for n in range(4) for each in step(f"Result {n}."))]
    await proxy.ask("Hi", messages=history)
    (body,) = await rendered(proxy, messages=[*history, *step("Result 4.")])
    assert [message["role"] for message in body["messages"]] == ["system", "user", "assistant", "tool"]
    assert body["messages"][-1]["content"] == "Result 4."
    assert all(f"Result {n}." in proxy.fake.generations[0].prompt for n in range(5))


async def test_a_small_request_is_left_to_the_server(proxy, monkeypatch):
    monkeypatch.undo()
    long = {"messages": [Message("user", "Weather in Oslo?" * 300)]}
    assert [await checks(proxy), await checks(proxy)] == [1, 1]
    assert [await checks(proxy, **long), await checks(proxy, **long)] == [1, 0]


async def test_a_sample_and_the_first_request_of_a_day_are_checked(proxy, monkeypatch):
    assert sum([await checks(proxy) for _ in range(2 * checked_renderer.SAMPLE_PERIOD)]) == 2

    class Tomorrow(datetime.date):
        @classmethod
        def today(cls):
            return datetime.date.today() + datetime.timedelta(1)

    monkeypatch.setattr(checked_renderer, "date", Tomorrow)
    assert [await checks(proxy), await checks(proxy)] == [1, 0]


async def test_a_server_that_changed_is_noticed_before_any_wrong_prompt(proxy, caplog):
    proxy.fake.edit = lambda prompt, _: f"Today is Monday.{prompt}"
    for _ in range(2):
        await proxy.ask("Hi")
        assert proxy.fake.generations[0].prompt.startswith("Today is Monday.")
    assert caplog.text.count("prompt differs") == 1


async def test_new_requests_do_not_take_the_place_of_the_sample(proxy, monkeypatch):
    monkeypatch.setattr(checked_renderer, "SAMPLE_PERIOD", 5)
    known = 0
    for number in range(10):
        assert await checks(proxy, messages=[Message("system", f"Rule {number}."), ASK]) == 1
        known += await checks(proxy)
    assert known == 2


@pytest.mark.parametrize("lacks", ["system", "tools"])
async def test_a_new_default_for_what_a_request_lacks_is_noticed(proxy, lacks):
    fields = (
        {"messages": [ASK]} if lacks == "system" else {"messages": [Message("system", "Be brief."), ASK], "tools": ()}
    )
    await proxy.ask("Hi", **fields)

    def with_a_default(prompt, body):
        has_it = body.get("tools") if lacks == "tools" else body["messages"][0]["role"] == "system"
        return prompt if has_it else f"House rules.{prompt}"

    proxy.fake.edit = with_a_default
    await proxy.ask("Hi", **fields)
    assert proxy.fake.generations[0].prompt.startswith("House rules.")


async def test_a_text_that_we_cannot_cut_cleanly_is_left_to_the_server(proxy, monkeypatch):
    monkeypatch.setattr("proxy.prompting.local_codec._SLICE_CHARACTERS", 301)
    unbroken = {"messages": [Message("user", "Hello" * 200)]}
    assert [await checks(proxy, **unbroken), await checks(proxy, **unbroken)] == [1, 1]
    monkeypatch.undo()
    monkeypatch.setattr(checked_renderer, "MIN_LOCAL_BYTES", 0)
    assert await checks(proxy) == 0


@pytest.mark.parametrize(
    "edit",
    [
        lambda prompt, body: prompt.replace("x" * 300, "[cut]"),
        lambda prompt, body: prompt.replace("Windy", "[redacted]"),
        lambda prompt, body: prompt.replace("ø", "\\u00f8"),
        lambda prompt, body: prompt.replace("1.5", "1.50").replace("null", "None"),
        lambda prompt, body: prompt.replace("  <|im_end|>", "<|im_end|>"),
        lambda prompt, body: prompt + "!" * ("style" in (body.get("chat_template_kwargs") or {})),
        lambda prompt, body: prompt + "!" * (len(body["messages"]) > 15),
    ],
    ids=[
        "cuts long results",
        "redacts a word",
        "escapes",
        "spells values otherwise",
        "trims",
        "reads a variable",
        "counts messages",
    ],
)
async def test_a_template_that_differs_only_now_and_then_never_gets_a_wrong_prompt(proxy, edit, caplog):
    proxy.fake.edit, rng = edit, random.Random(0)
    results, values = ["Sunny."] * 9 + ["x" * 1000, "Tromsø", "Windy.", "Dry.  "], ['"Oslo"'] * 9 + ["1.5", "null"]
    async with rig(proxy.fake.vocabulary.folder, FakeVllmWithEdits, render="server") as plain:
        plain.fake.edit = edit
        for turn in range(40):
            steps = (step(rng.choice(results), f'{{"city": {rng.choice(values)}}}') for _ in range(turn // 4))
            fields = {"messages": [ASK, *(each for pair in steps for each in pair)], "tools": [WEATHER]}
            fields["template_kwargs"] = {"style": "terse"} if rng.random() < 0.1 else {}
            for side in (proxy, plain):
                await side.ask("Hi", **fields)
            assert proxy.fake.generations[0].prompt_ids == plain.fake.generations[0].prompt_ids
    assert caplog.text.count("prompt differs") == 1
