"""Walks every field of the servers' own Chat request models."""

import re

import pytest

from tests.servers.comparison import QUESTION
from tests.servers.examples import (
    CITY,
    NO_THINKING,
    PARIS,
    THOUGHT,
    TOOLS,
    after_thought,
    json_format,
    object_of,
    written,
)
from tests.servers.fields import CONTINUED, COUNTING, DIFFERENT_BY_DESIGN, EFFECTS, FOR_MEDIA, REFUSED, RELAYED
from tests.servers.models import JSON_CALLER
from tests.servers.outcome import Choice
from tests.serving import CLIENT

pytestmark = pytest.mark.models(JSON_CALLER, servers=["vllm", "sglang"])

PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]}]


@pytest.fixture(scope="session")
def declared(server):
    """The fields of the server's request model, with their schemas."""
    return CLIENT.get(f"{server.url}/openapi.json").json()["components"]["schemas"]["ChatCompletionRequest"][
        "properties"
    ]


def test_every_field_is_classed(declared):
    classes = [EFFECTS, DIFFERENT_BY_DESIGN, RELAYED, REFUSED]
    assert len(declared) > 50
    assert {name: count for name in declared if (count := sum(name in each for each in classes)) != 1} == {}


def test_a_field_has_the_same_effect(compare, declared, subtests):
    for name in [name for name in EFFECTS if name in declared]:
        effect = EFFECTS[name]
        fields = effect.beside | {name: effect.value}
        with subtests.test(name):
            direct = compare.direct(effect.script, **fields)
            ours = compare.ours(effect.script, **fields)
            if direct.error:
                assert compare.stream and "stream" in str(direct.error) and "stream" in str(ours.error)
            else:
                assert effect.seen(ours) == effect.seen(direct)
                assert effect.seen(direct) != effect.seen(
                    compare.direct(effect.script, **effect.beside | effect.without)
                )


def test_a_relayed_field_reaches_the_server(compare, declared, subtests):
    for name in sorted(RELAYED & declared.keys()):
        fields = NO_THINKING | {name: [[["of no type"]]], "messages": PICTURE if name in FOR_MEDIA else QUESTION}
        with subtests.test(name):
            direct, ours = compare.direct("Hello", **fields), compare.ours("Hello", **fields)
            assert direct.error and name in str(direct.error)
            assert ours.error and name in str(ours.error) and ours.error.get("code") != "unsupported_parameter"


def test_a_refused_field_is_named(compare, declared):
    for name in REFUSED.keys() & declared.keys():
        ours = compare.ours("Hello", messages=QUESTION, **{name: "anything"})
        assert (ours.error["code"], ours.error["param"], ours.generations) == ("unsupported_parameter", name, [])


def test_special_tokens_are_kept_on_request_and_markers_are_still_read(compare):
    script = after_thought("a<|python_tag|>b\n" + written(JSON_CALLER, PARIS))
    for skips, text in ((True, "ab"), (False, "a<|python_tag|>b")):
        ours = compare.ours(script, tools=TOOLS, skip_special_tokens=skips, spaces_between_special_tokens=True)
        assert ours.reply == Choice(text, THOUGHT, [PARIS], "tool_calls")


def test_a_structural_tag_binds_the_answer(compare):
    structure = {"begin": "<city>", "schema": object_of(size={"type": "integer"}), "end": "</city>"}
    tag = {"type": "structural_tag", "structures": [structure], "triggers": ["<city>"]}
    script = '<think>\nA <city> tag.\n</think>\n\nHere: <city>{"name": "Oslo", "size": 7}</city>'
    direct, ours = compare.both(script, response_format=tag)
    assert ours.reply == direct.reply
    assert ours.reply.reasoning == "A <city> tag." and "Oslo" not in ours.reply.text and "7" in ours.reply.text


def test_a_grammar_costs_no_token_of_the_limit(compare, server):
    fields = {"regex": "[0-9]{2}"} if server.name == "sglang" else {"structured_outputs": {"regex": "[0-9]{2}"}}
    script = f"<think>\n{COUNTING} {COUNTING}\n</think>\n\n12"
    direct = compare.direct(script, **fields)
    ours = compare.ours(script, max_tokens=direct.tokens, **fields)
    assert ours.reply == direct.reply == Choice("12", f"{COUNTING} {COUNTING}")


def test_calls_are_checked_on_the_chat_route(compare):
    broken = '<tool_call>\n{"name": "get_weather", "arguments": {"city": Paris"}}\n</tool_call>'
    chat_only = {"truncate_prompt_tokens": 4000, "return_cached_tokens_details": True, "tools": TOOLS, **NO_THINKING}
    ours = compare.ours(broken, written(JSON_CALLER, PARIS), **chat_only)
    assert (ours.reply.calls, len(ours.generations)) == ([PARIS], 2)


def test_one_id_serves_several_choices_and_a_forced_call(compare):
    named = {"rid": "order-17", "request_id": "order-17", "tools": TOOLS, "tool_choice": "required", **NO_THINKING}
    ours = compare.ours("Sunny.", "Sunny.", written(JSON_CALLER, PARIS), n=2, delay=0.005, **named)
    assert [choice.ending for choice in ours.choices] == ["tool_calls"] * 2 and len(ours.generations) == 4


@pytest.mark.parametrize("limit", [0, -1])
def test_an_unusual_limit_is_taken_where_the_server_takes_it(compare, limit):
    direct, ours = (side("Hello", max_tokens=limit, **NO_THINKING) for side in (compare.direct, compare.ours))
    assert (bool(ours.error), ours.choices) == (bool(direct.error), direct.choices)


@pytest.mark.models(JSON_CALLER, servers=["vllm", "vllm-rust", "sglang"])
def test_a_grammar_beside_a_prefill_or_a_tiny_limit_works_as_directly(compare, server):
    fields = {"regex": "[0-9]{2}"} if server.name == "sglang" else {"structured_outputs": {"regex": "[0-9]{2}"}}
    for more in (CONTINUED, {"max_tokens": 3}):
        direct, ours = (side(" three 12", **fields, **more) for side in (compare.direct, compare.ours))
        # Where the server files it all as reasoning, we go on to an answer.
        assert ours.reply.reasoning == direct.reply.reasoning and direct.reply.text in ("", ours.reply.text)
        assert re.fullmatch("[0-9]{0,2}", ours.reply.text)


def test_reasoning_that_stays_in_the_content_is_still_known_for_reasoning(compare):
    inline, thought = {"separate_reasoning": False}, after_thought("").strip()
    answer = '{"city": "Oslo", "population": 7}'
    assert compare.ours(after_thought(answer), response_format=json_format(CITY), **inline).reply == Choice(
        after_thought(answer)
    )
    forced = compare.ours(
        after_thought("Sunny."), written(JSON_CALLER, PARIS), tools=TOOLS, tool_choice="required", **inline
    )
    assert forced.reply == Choice(thought, "", [PARIS], "tool_calls")
    assert compare.ours(after_thought("Sunny."), include_reasoning=False, **inline).reply == Choice("Sunny.")


def test_prefilled_reasoning_goes_on_as_reasoning(compare):
    begun = [*QUESTION, {"role": "assistant", "content": "<think>\nSo"}]
    ours = compare.ours(" it is.\n</think>\n\nSunny.", **CONTINUED | {"messages": begun}, include_reasoning=False)
    assert ours.reply == Choice("Sunny.")


def test_beams_are_counted_as_directly(compare, declared):
    fields = {"use_beam_search": True, "n": 2, "max_tokens": 3, "temperature": 1, **NO_THINKING}
    assert compare.ours(COUNTING, **fields).tokens == compare.direct(COUNTING, **fields).tokens
