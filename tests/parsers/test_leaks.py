"""Markup in content is noticed, and talk of markup is not."""

import pytest

import parsers
from parsers.leaks import LeakWatch
from parsers.writing.layout import write_calls
from tests.outside import ROOT
from tests.parsers.support import tool

TOOLS = [tool("weather", city="string"), tool("clock"), tool("search", query="string")]
TOKENS = {"<|im_start|>", "[INST]", "</think>"}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'


def find_leak(text, tools, special_tokens=()):
    watch = LeakWatch(tools, special_tokens)
    watch.add(text)
    return watch.finish()


@pytest.mark.parametrize("format", [f for f in parsers.FORMATS.values() if f.calls], ids=lambda format: format.name)
def test_a_call_in_any_format_is_a_leak(format):
    text = "One moment.\n" + write_calls(format, [("weather", {"city": "Oslo"})])
    assert find_leak(text, TOOLS) == "call"
    assert find_leak(text, []) is None


@pytest.mark.parametrize(
    "text",
    [
        'weather{"city": "Oslo"}',
        'commentary to=functions.weather json{"city": "Oslo"}',
        "call:weather{city:Oslo}",
        '{"arguments": {"city": "Oslo"}, "name": "weather"}',
        '{"name": "clock", "arguments": {}}',
        '<use tool="weather" n="1">{"city": "Oslo"}</use>',
        '<use name="weather">\n<city>Oslo</city>\n</use>',
        '<tool_call>{"name": "unheard_of", "arguments": {}}</tool_call>',
        "[clock()]",
        'Action: weather\nAction Input: {"city": "Oslo"}',
        f"```\ncode\n```\n{CALL}",
        f'You said "cold", and `x`. {CALL}',
        f"A stray ` sign.\n\n{CALL}",
    ],
)
def test_a_call_with_lost_or_unknown_markers_is_a_leak(text):
    assert find_leak(text, TOOLS, TOKENS) == "call"


@pytest.mark.parametrize("text", ["Four.<|im_start|>user", "Hm.\n</think>\n\nFour.", "[INST] And now?"])
def test_a_special_token_is_a_leak(text):
    assert find_leak(text, [], TOKENS) == "special_token"
    assert find_leak(text, []) is None


@pytest.mark.parametrize(
    "text",
    [
        "The weather (city: Oslo) is mild, says the clock {roughly}.",
        'You can call weather(city="Oslo") for that.',
        '{"weather": {"degrees": 3}, "name": "search"}',
        '{"name": "weather", "description": "The weather.", "parameters": {"type": "object"}}',
        '<form><input name="search"> takes a <b>query</b></form>',
        "The <|im_start|> token opens a turn, and <tool_call> opens a call.",
        "模型用</think>结束思考。",
        "It ends with '</think>'.",
        f"`{CALL}` and ``[INST] ` ``",
        f"Like so:\n```xml\n{CALL}\n[INST]\n```\nDone.",
        f"````\n```\n{CALL}\n````",
        f"1. Write:\n   ~~~\n   {CALL}\n   ~~~",
        f"Never closed:\n```\n{CALL}",
        f"Like so:\n\n    {CALL}\n    [INST]",
        f"> {CALL}",
        f"| Hermes | {CALL} |",
        f'The page says "run {CALL} now".',
    ],
)
def test_prose_and_quoted_markup_are_no_leak(text):
    assert find_leak(text, TOOLS, TOKENS) is None


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/*.md")), ids=lambda page: page.name)
def test_our_own_manual_is_no_leak(page):
    assert find_leak(page.read_text(), TOOLS, TOKENS) is None


@pytest.mark.parametrize(("lead", "leak"), [("", "call"), ("```\n", None)])
@pytest.mark.parametrize("filler", ["A line of words.\n", "x" * 17])
def test_a_long_reply_is_read_without_being_held(lead, filler, leak):
    watch = LeakWatch(TOOLS, TOKENS)
    for piece in [lead, *[filler] * 20_000, "\n", *CALL, *[filler] * 1000]:
        watch.add(piece)
        assert len(watch._unread) < 10_000
    assert watch.finish() == leak
