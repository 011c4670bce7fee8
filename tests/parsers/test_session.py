"""A session that is fed tokens: stop ids, and markers that are tokens of their own."""

import pytest

import parsers
from parsers.formats import find_format
from tests.parsers.reading.examples import THINKING, TOOLS
from tests.parsers.support import decoded


def test_tokens_after_the_stop_token_are_not_recorded():
    session = parsers.open_session("hermes", TOOLS, vocabulary=parsers.Vocabulary(stop_ids={2}))
    results = [session.feed_token(id, text) for id, text in [(5, "Hi <"), (2, "<|im_end|>"), (6, "more")]]
    assert [(each.is_stop, each.record_token) for each in results] == [(False, True), (True, True), (True, False)]
    events = [event for each in results for event in each.events] + session.finalize("stop")
    assert parsers.collect(events)["content"] == "Hi <"


def test_a_quote_spelled_in_ordinary_tokens_does_not_end_a_string():
    marks = {1: "<|tool_call>", 2: '<|"|>', 3: "<tool_call|>"}
    session = parsers.open_session("gemma4", TOOLS, vocabulary=parsers.Vocabulary(marks))
    tokens = [1, "call:save{path:", 2, "a<|", '"|>b', 2, "}", 3]
    results = [session.feed_token(*((each, marks[each]) if each in marks else (0, each))) for each in tokens]
    events = [event for result in results for event in result.events] + session.finalize("stop")
    calls = decoded(parsers.collect(events))["tool_calls"]
    assert calls == [{"name": "save", "arguments": {"path": 'a<|"|>b'}}]


def test_a_marker_token_may_hold_the_text_of_another():
    session = parsers.open_session(
        "hermes", TOOLS, THINKING, vocabulary=parsers.Vocabulary({1: "</think>", 2: "think>"})
    )
    events = [
        event for token in [(0, "Hm"), (1, "</think>"), (0, "Yes")] for event in session.feed_token(*token).events
    ]
    assert parsers.collect(events)["content"] == "Yes"


def test_a_format_is_found_by_its_name_or_alias():
    assert find_format("muse-spark").name == "onyx"
    with pytest.raises(ValueError, match="choose from hermes"):
        parsers.open_session("hermez")
