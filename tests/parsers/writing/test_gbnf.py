"""The GBNF of a forced call, as llguidance reads it, against the parser and a validator."""

import itertools
import random
import re
import time
from dataclasses import replace

import jsonschema_rs
import pytest

import parsers
from parsers.writing.call_prefix import force_call
from parsers.writing.grammar import GrammarSpec
from parsers.writing.layout import write_calls
from tests.parsers.writing.gbnf_support import (
    ARITHMETIC,
    BAD_CALLS,
    CALLS,
    EDIT,
    SCHEMAS,
    accepts,
    following,
    forced,
    matcher_of,
    one_of,
    read_valid_call,
)
from tests.parsers.writing.speller import KEYWORDS, SPELLINGS, junk, speller

HERMES, QWEN = parsers.FORMATS["hermes"], parsers.FORMATS["qwen-xml"]
BODIES = [pytest.param(parsers.FORMATS[name], id=name) for name in ("hermes", "qwen-xml", "gemma4", "pythonic")]


def takes(schema, values, format=HERMES):
    prefix = forced(format, {"f": one_of(schema)})
    return [value for value in values if accepts(format, prefix, [("f", {"input": value})])]


@pytest.mark.parametrize("format", SPELLINGS)
def test_a_random_walk_reads_back_as_a_valid_call(format):
    vocabulary, rng, count = speller(format, False), random.Random(7), 0
    for tools in (SCHEMAS, {"book": SCHEMAS["book"]}):
        prefix = forced(format, tools)
        start = matcher_of(format, replace(prefix, grammar=prefix.grammar.replace(" | [\\x01])", ")")))
        for text in filter(None, (vocabulary.walk(start.deep_copy(), rng) for _ in range(10))):
            count += bool(read_valid_call(format, prefix.lead + text, tools))
    assert count > 7


@pytest.mark.parametrize("format", SPELLINGS)
def test_it_takes_valid_calls_and_no_others(format):
    any_tool = forced(format, SCHEMAS)
    for name, arguments in CALLS:
        assert accepts(format, any_tool, [(name, arguments)]), name
        assert accepts(format, forced(format, {name: SCHEMAS[name]}), [(name, arguments)]), name
    assert not [call for call in BAD_CALLS if accepts(format, any_tool, [call])]
    if format.calls[0].separator is not None:
        assert accepts(format, forced(format, SCHEMAS, CALLS[:1]), CALLS[:2])
        assert not accepts(format, any_tool, CALLS[:2])


def test_a_schema_is_preferred_where_it_says_it_all():
    book, edit = ({name: SCHEMAS[name]} for name in ("book", "edit"))
    for format, tools, has_schema in [(HERMES, book, True), (HERMES, edit, False), (QWEN, book, False)]:
        prefix = force_call(format, tools, (), with_schema=True, with_grammar=True)
        assert (bool(prefix.schema), bool(prefix.closing), not prefix.grammar) == (has_schema,) * 3
    assert "x-lark" not in str(force_call(HERMES, SCHEMAS, (), with_schema=True).schema)


@pytest.mark.parametrize("format", [HERMES, QWEN], ids=["json", "tags"])
def test_members_come_in_any_order_and_only_once(format):
    schema = {"properties": {key: {"type": "integer"} for key in "abcd"}, "required": ["c"]}
    prefix = forced(format, {"f": schema})
    for keys in itertools.chain(*(itertools.permutations("abcd", count) for count in (1, 2, 4))):
        assert accepts(format, prefix, [("f", dict.fromkeys(keys, 1))]) == ("c" in keys)
    twice = write_calls(format, [("f", {"c": 1, "d": 1})]).removeprefix(prefix.lead).replace("d", "c")
    assert not matcher_of(format, prefix).consume_tokens(speller(format, False).tokenizer.encode(twice).ids)


def test_among_many_members_the_required_ones_may_still_come_first():
    schema = {"properties": {f"k{at}": {"type": "integer"} for at in range(25)}, "required": ["k9", "k20"]}
    assert accepts(HERMES, forced(HERMES, {"f": schema}), [("f", {"k20": 1, "k9": 1, "k0": 1, "k12": 1})])


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_ranges_agree_with_the_validator(kind):
    rng, edges = random.Random(1), [-1000, -12.5, -1, -0.05, 0, 0.001, 0.5, 1, 7, 9.99, 10, 99, 100, 255, 65535]
    steps = (-1, 0, 1) if kind == "integer" else (-1, -0.01, 0, 0.01, 1)
    values = sorted({round(edge + step, 3 if kind == "number" else None) for edge in edges for step in steps})
    for _ in range(25):
        low, high = sorted(rng.sample(edges, 2))
        bounds = {rng.choice(["minimum", "exclusiveMinimum"]): low, rng.choice(["maximum", "exclusiveMaximum"]): high}
        schema = {"type": kind, **dict(rng.sample(sorted(bounds.items()), rng.choice([1, 2, 2])))}
        if valid := [value for value in values if jsonschema_rs.is_valid(schema, value)]:
            assert takes(schema, values) == valid, schema


@pytest.mark.parametrize("format", BODIES)
@pytest.mark.parametrize("pattern", ["b", "^a|c$", r"^(a?|b*)*$", r'^[^"\d]{2,}$', r"(?i)^A\W?$", r"^(\\|\n)+$", "^$"])
def test_patterns_agree_with_another_engine(format, pattern):
    texts = ["", "a", "ab", "cab", "bc", 'a"', "a1", "a\\", "\\\n\\", "éé", "A-"]
    expected = [text for text in texts if re.search(pattern, text, re.ASCII)]
    assert takes({"type": "string", "pattern": pattern}, texts, format) == expected


def test_what_cannot_be_expressed_is_loosened():
    assert takes({"type": "string", "pattern": r"^(?!a)[a-c]$"}, ["a", "b", "d"]) == ["a", "b"]
    assert takes({"type": "string", "pattern": r"^\p{L}$", "maxLength": 2}, ["é", "1", "abc"]) == ["é", "1"]
    assert takes({"type": "string", "maxLength": 10**6}, ["a" * 1500])
    assert takes({"oneOf": [{"const": at} for at in range(300)]}, [0, 299, 300]) == [0, 299]


@pytest.mark.parametrize("format", BODIES)
def test_any_junk_for_a_schema_gives_a_grammar(format):
    rng = random.Random(3)
    for _ in range(40):
        schema = {"properties": {"a": junk(rng), "b": junk(rng)}, rng.choice(KEYWORDS): junk(rng)}
        assert not matcher_of(format, forced(format, {"odd": schema})).is_error(), schema


def test_size_and_time_are_bounded():
    wide = {"properties": {f"key{at}": {"type": "integer", "minimum": at} for at in range(3000)}}
    steps = {f"d{at}": {"anyOf": [{"$ref": f"#/$defs/d{at + 1}"}] * 60} for at in range(12)}
    branching = one_of({"$ref": "#/$defs/d0"}) | {"$defs": steps}
    many = {f"t{at}": {"properties": {f"{key}{at}": {} for key in "abcdefg"}} for at in range(128)}
    for tools in ({"f": wide}, {"f": branching}, many):
        start = time.process_time()
        prefix = forced(QWEN, tools)
        assert time.process_time() - start < 5 and len(prefix.grammar) < 800_000
        matcher_of(QWEN, prefix)


@pytest.mark.parametrize("markers_are_tokens", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize("format", [*BODIES, pytest.param(parsers.FORMATS["glm"], id="glm")])
def test_the_bundled_grammar_enforces_a_custom_tools_own(format, markers_are_tokens):
    vocabulary, spec = speller(format, markers_are_tokens), GrammarSpec(SCHEMAS)
    assert vocabulary.accepts(spec, write_calls(format, [("edit", {"input": EDIT}), ("ping", {})]))
    assert not vocabulary.accepts(spec, write_calls(format, [("edit", {"input": EDIT.replace("DROP", "LOSE")})]))


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (ARITHMETIC, ["1" + " + 2*3" * 30, "((PI) - abc)", "(" * 20 + "1" + ")" * 20], ["1 +", "(1", "a", "1 2"]),
        ('start: ["x"] W{2}\nW: /[a\\/]/ "\\""', ['xa"/"', 'a"a"'], ['a"', "xx"]),
        ('start: a "x"\na: start "y" | "z"', ["zxyx", "left recursion is loosened"], []),
        ('start: ("a" ~ 1000) ~ 1000', ["too long to write"], []),
        ("start: %json {}", ["beyond this reader"], []),
        ("start: missing (", ["malformed"], []),
    ],
)
def test_lark_grammars(grammar, good, bad):
    assert takes(following(grammar)["properties"]["input"], good + bad) == good
