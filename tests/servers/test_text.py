"""Replies with no call in them."""

import pytest

from tests.servers.examples import NO_THINKING, THOUGHT, after_thought
from tests.servers.models import JSON_CALLER, TAG_CALLER
from tests.servers.outcome import Choice

pytestmark = pytest.mark.models(JSON_CALLER, TAG_CALLER)

COUNTING = "one two three four five six seven eight nine ten eleven twelve"
"""Each word is one token."""
SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "printed")


def test_the_server_is_recognised_and_raw_mode_is_preferred(server, proxies, route):
    name = {"vllm": "vLLM", "vllm-rust": "vLLM", "sglang": "SGLang", "llama.cpp": "llama.cpp"}[server.name]
    line = proxies(route).wait_for_output(" mode").output()
    assert f"on {name}" in line and f"{route.mode} mode" in line and f"format {server.model.format}" in line


def test_plain_text(compare):
    assert compare.same("It is sunny.", **NO_THINKING) == Choice("It is sunny.")


def test_reasoning(compare):
    assert compare.same(after_thought("It is sunny.")) == Choice("It is sunny.", THOUGHT)


def test_unicode(compare):
    text = "Il fait beau 🦩, 天気がいい, مشمس"
    messages = [{"role": "system", "content": "Réponds vite."}, {"role": "user", "content": text}]
    assert compare.same(f"<think>\n🦩?\n</think>\n\n{text}", messages=messages) == Choice(text, "🦩?")


def test_the_limit_cuts_text(compare):
    assert compare.same(COUNTING, max_tokens=3, **NO_THINKING) == Choice("one two three", ending="length")


def test_the_limit_cuts_reasoning(compare):
    reply = compare.same(f"<think>\n{COUNTING}", max_tokens=6)
    assert reply.reasoning.startswith("one two three") and (reply.text, reply.ending) == ("", "length")


@pytest.mark.parametrize("delay", [0, 0.005], ids=["unpaced", "paced"])
def test_a_stop_string_ends_the_text_and_the_count(compare, delay):
    direct, ours = compare.both(COUNTING, stop=["ven ei"], delay=delay, **NO_THINKING)
    assert ours.reply == direct.reply == Choice("one two three four five six se")
    assert ours.tokens == 8


def test_every_choice_arrives(compare):
    direct, ours = compare.both(after_thought("Sunny."), after_thought("It rains."), n=2, temperature=1)
    for side in (direct, ours):
        assert sorted(side.choices, key=str) == [Choice("It rains.", THOUGHT), Choice("Sunny.", THOUGHT)]
    assert ours.tokens == sum(len(generation.tokens) for generation in direct.generations)


@pytest.mark.parametrize("given", [{}, {"temperature": 0.25, "top_p": 0.5}], ids=["defaults", "given"])
def test_the_engine_samples_alike(compare, given):
    direct, ours = (
        {name: side.generations[0].sampling.get(name) for name in SAMPLING}
        for side in compare.both(after_thought("Sunny."), **given)
    )
    assert ours == direct


def test_special_tokens_stay_out_of_the_text(compare):
    """Directly, that depends on the server's parsers: vLLM's for Qwen3's reasoning lets them through."""
    _, ours = compare.both("a<|start_header_id|>b<|python_tag|>c", **NO_THINKING)
    assert ours.reply == Choice("abc")


def test_pace_changes_neither_the_reply_nor_its_usage(compare):
    script = f"<think>\n{COUNTING}\n</think>\n\n{COUNTING}"
    merged, paced = (compare.ours(script, delay=delay) for delay in (0, 0.005))
    assert merged.reply == paced.reply == Choice(COUNTING, COUNTING)
    assert merged.usage["completion_tokens_details"] == paced.usage["completion_tokens_details"]
    assert merged.usage["completion_tokens_details"]["reasoning_tokens"] >= len(COUNTING.split())


def test_a_reasoning_budget_holds_at_any_pace(compare):
    script = f"<think>\n{COUNTING} {COUNTING}\n</think>\n\nSunny."
    merged, paced = (compare.ours(script, delay=delay, thinking_token_budget=6) for delay in (0, 0.005))
    assert merged.reply == paced.reply and merged.tokens == paced.tokens
    assert merged.reply.text == "Sunny." and 3 <= len(merged.reply.reasoning.split()) <= 6


def test_a_turn_that_ends_inside_reasoning_goes_on(compare):
    _, ours = compare.both(f"<think>\n{THOUGHT}", "Sunny.")
    assert ours.reply == Choice("Sunny.", THOUGHT)
    assert compare.server.vocabulary.join(ours.generations[1].prompt).rstrip().endswith(b"</think>")


def test_it_goes_on_only_once(compare):
    ours = compare.ours(f"<think>\n{THOUGHT}", "")
    assert len(ours.generations) == 2
