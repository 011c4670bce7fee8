"""An outline makes a call take few steps, in every format, and changes no token."""

import random
import time
from functools import partial

import pytest
from pydantic import TypeAdapter

from engine_adapter.local.constraints.vocabulary import ModelVocabulary
from engine_adapter.local.drafters.outline_cursor import Outline, OutlineCursor
from engine_adapter.local.drafters.outline_drafter import MAX_GUESS_CHARACTERS, OutlineDrafter, guess
from engine_adapter.local.drafters.outline_values import complete_value
from engine_adapter.local.http.protocol import MAX_OUTLINE_SIZE, read_request
from engine_adapter.local.sequence import SamplingParams, Sequence
from parsers.formats import FORMATS
from parsers.writing.layout import write_calls
from parsers.writing.outline import MAX_MEMBERS, build_outline
from tests.engine_adapter.local import tiny
from tests.engine_adapter.local.served import complete, served
from tests.parsers.support import tool

STOP = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
FUNCTIONS = [
    tool(
        "sail", ["to", "crew", "via"], crew="integer", to="string", via={"type": "array", "items": STOP}, log="string"
    ),
    tool("wait", ["hours"], hours=["number", "null"]),
]
TOOLS = {each["function"]["name"]: each["function"]["parameters"] for each in FUNCTIONS}
PROMPT = "Take 12 hands to Port Ellen by way of Oban, and wait 2.5 hours.\n"
CALLS = [("sail", {"crew": 12, "to": "Port Ellen", "via": [{"port": "Oban"}]}), ("wait", {"hours": 2.5})]
HERMES = FORMATS["hermes"]
OPENING = '<tool_call>\n{"name": "sail", "arguments": {'


def outline_of(format, tools=TOOLS):
    return TypeAdapter(Outline).validate_python(build_outline(format, tools))


def guess_after(output, outline=None):
    cursor = OutlineCursor(outline or outline_of(HERMES))
    cursor.read(output)
    return guess(cursor, PROMPT + output)


def unforeseen(format, output):
    """The characters that a model has to write itself, if every right guess is taken."""
    outline, at, written = outline_of(format), 0, ""
    while at < len(output):
        for character in guess_after(output[:at], outline):
            if not output.startswith(character, at):
                break
            at += 1
        written, at = written + output[at : at + 1], at + 1
    return written


@pytest.mark.parametrize("format", [each for each in FORMATS.values() if each.calls], ids=lambda each: each.name)
def test_a_model_writes_little_more_than_each_choices_first_character(format):
    output = write_calls(format, CALLS[: 1 if format.calls[0].separator is None else 2]).replace("'", '"')
    # Six choices: two names and four values. The rest is the start of a second call, and the calls' indices.
    assert len(unforeseen(format, output)) <= 15, output


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("", '<tool_call>\n{"name": "'),
        ('<tool_call>\n{"name": "s', 'ail", "arguments": {"crew": '),
        (OPENING + '"crew": 1', '2, "to": "'),
        (OPENING + '"crew": 12, "to": "', ""),
        (OPENING + '"to": "Port', ' Ellen", "crew": '),
        (OPENING + '"via": [{"port": "Oban"},', ' {"port": "'),
        (OPENING + '"crew": 1, "to": "x", "via": [{"port": "Ob', 'an"}]}}\n</tool_call>'),
        (OPENING + '"crew": 1, "to": "x", "via": [],', ' "log": "'),
        (OPENING + '"to": "a \\"b\\" c', '", "crew": '),
        (OPENING + '"to": "C:\\\\",', ' "crew": '),
        (OPENING + '"log": "' + "A long entry. " * 9, ""),
        (OPENING + '"unknown": "a member that is not in the schema', ""),
        ("Prose", ""),
        ("Prose with a <", ""),
        ("<think>Hm.</think>\n\n<tool_call>", '\n{"name": "'),
        (write_calls(HERMES, CALLS[:1]), ""),
        (write_calls(HERMES, CALLS[:1]) + "\n", '<tool_call>\n{"name": "'),
    ],
)
def test_what_is_guessed(output, expected):
    assert guess_after(output) == expected


def test_a_name_that_starts_another_is_told_from_it():
    outline = outline_of(FORMATS["glm"], {"get": STOP, "get_all": TOOLS["wait"]})
    assert guess_after("<tool_call>get<", outline) == "arg_key>port</arg_key><arg_value>"
    assert guess_after("<tool_call>get_", outline) == "all<arg_key>hours</arg_key><arg_value>"


@pytest.mark.parametrize(
    ("value", "source", "rest"),
    [
        ("Bank", "the Bank of New York opens", " of New York"),
        ("Cam", "scams and camping trips", "ping"),
        ("400", "a loan of $400,000, or less", "000"),
        ("0", "from 10 to 0.25.", ".25"),
        ("src", "open src/app/main.py, please", "/app/main.py"),
        ("hello", "say 'hello there, you' twice", " there, you"),
        ("Oslo", "Bergen", ""),
    ],
)
def test_a_value_is_completed_from_the_text_before_it(value, source, rest):
    assert complete_value(value, source) == rest


def test_no_outline_or_output_makes_a_guess_fail_or_go_on_for_ever():
    chance = random.Random(0)

    def text(most=2):
        return "".join(chance.choices('ab\\"', k=chance.randint(0, most)))

    def outline(depth):
        parts = tuple(outline(depth - 1) for _ in range(chance.randint(0, 2) if depth else 0))
        return Outline(text(), parts, text(1), text(), chance.random() < 0.5)

    assert 0 < max(len(guess_after(text(12), outline(3))) for _ in range(3000)) < 100


def test_an_outline_is_small_and_plain_whatever_the_schemas():
    tree = {"type": "object", "properties": {key: {"$ref": "#"} for key in "abcdefgh"}}
    odd = {"properties": {"\ud800": {}, "k" * 1000: {}, "fine": 7}, "required": 7}
    tools = {"odd": odd, "tree": tree} | {f"tool{number}": TOOLS["sail"] for number in range(1000)}
    start, outline = time.process_time(), outline_of(HERMES, tools)
    assert time.process_time() - start < 1
    assert outline.size() < 100 * (len(tools) + MAX_MEMBERS) < MAX_OUTLINE_SIZE
    assert [part.opener for part in outline.parts[0].parts] == ['"fine": "']


def test_neither_long_texts_nor_many_parts_can_slow_every_step():
    assert len(guess_after("", Outline("long " * 50_000))) == MAX_GUESS_CHARACTERS
    assert Outline(parts=(Outline("a"),) * 10_000).size() > MAX_OUTLINE_SIZE


def test_unknown_keys_of_an_outline_are_ignored():
    outline = read_request(b'{"prompt": "a", "outline": {"size": 1, "parts": [{"size": 1}]}}').outline
    assert outline.size() == Outline(parts=(Outline(),)).size()


def test_a_draft_waits_for_whole_characters_and_holds_only_the_models_ids():
    tokenizer, outline = tiny.tokenizer().backend_tokenizer, Outline("é harbour[CALL]")
    first, *rest = tokenizer.encode(outline.opener).ids

    def draft(output, width=tiny.WIDTH):
        sequence = Sequence([7], SamplingParams(99, outline=outline))
        sequence.tokens.extend(output)
        return OutlineDrafter(ModelVocabulary(tokenizer, width)).propose({sequence: 15})[sequence]

    assert (draft([]), draft([first]), draft([first, rest[0]])) == ([first, *rest], [], rest[1:])
    assert draft([], width=rest[1]) == [first, rest[0]]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1}], ids=["greedy", "sampled"])
async def test_a_right_a_wrong_and_an_oversized_outline_change_no_token(llama, sampling):
    letters = dict.fromkeys(tiny.tokenizer().convert_tokens_to_ids(list("0123")), 30)
    body = {"prompt": "the sea", "max_tokens": 40, "logit_bias": letters, **sampling}
    with served(llama) as (url, engine):
        accepted = partial(tiny.counted, engine, "accepted_draft_tokens", drafter="outline")

        async def text_and_accepted(**outline):
            before, reply = accepted(), await complete(url, **body, **outline)
            return reply["choices"][0]["text"], accepted() - before

        text, _ = await text_and_accepted()
        assert await text_and_accepted(outline={"opener": text}) == (text, 37)
        misled, count = await text_and_accepted(outline={"opener": text[:5] + "wrong"})
        assert misled == text and 5 <= count < 20
        assert await text_and_accepted(outline={"opener": text, "closer": "x" * MAX_OUTLINE_SIZE}) == (text, 0)
        assert (await complete(url, **body, outline={"parts": ["text"]}))["error"]["param"] == "outline"
