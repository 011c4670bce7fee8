"""A grammar and a reader come from one declaration, and must agree with each other and with the schema."""

import json
import random

import pytest

import parsers
from parsers.writing.grammar import GrammarSpec, announces_calls
from parsers.writing.layout import answer_span, write_calls
from parsers.writing.schemas import expressible_arguments, expressible_schema
from tests.parsers.writing.speller import KEYWORDS, SCHEMAS, SPELLINGS, check_walks, junk, speller


@pytest.mark.parametrize("markers_are_tokens", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize("format", SPELLINGS)
def test_a_random_walk_reads_back_as_valid_calls(format, markers_are_tokens):
    check_walks(format, markers_are_tokens)


@pytest.mark.parametrize("format", SPELLINGS)
def test_it_takes_what_its_spec_allows_and_nothing_else(format):
    vocabulary, answer = speller(format, True), answer_span(format)
    lead = (answer.opener + answer.closer) * format.always_answers
    good = ("plant", {"bed": "07", "code": "AB-1", "count": 3, "note": "a </b> 'c'", "point": [1.5, True]})
    one, two = (lead + write_calls(format, calls) for calls in ([good], [good, ("ping", {})]))
    one, prose = one.removesuffix("<|call|>"), answer.opener + "No need." + answer.closer
    assert vocabulary.accepts(GrammarSpec(SCHEMAS), one)
    assert vocabulary.accepts(GrammarSpec(SCHEMAS), two) == (format.calls[0].separator is not None)
    assert not vocabulary.accepts(GrammarSpec(SCHEMAS, parallel=False), two)
    assert not vocabulary.accepts(GrammarSpec({"ping": SCHEMAS["ping"]}), one)
    assert not vocabulary.accepts(GrammarSpec(SCHEMAS), one.replace("3", "300"))
    assert not vocabulary.accepts(GrammarSpec(SCHEMAS), prose)
    assert not vocabulary.accepts(GrammarSpec(SCHEMAS), "")

    either = GrammarSpec(SCHEMAS, answer_schema={"type": "array"})
    assert vocabulary.accepts(either, one) and vocabulary.accepts(either, answer.opener + "[1, 2]" + answer.closer)
    assert not vocabulary.accepts(either, prose)
    assert vocabulary.accepts(GrammarSpec(prose=True), prose) and not vocabulary.accepts(GrammarSpec(prose=True), one)
    if announces_calls(format):
        free = GrammarSpec(SCHEMAS, prose=True)
        assert vocabulary.accepts(free, prose) and vocabulary.accepts(free, one)
        assert not vocabulary.accepts(free, one.replace("3", "300"))


@pytest.mark.parametrize("markers_are_tokens", [True, False])
def test_under_auto_a_call_is_constrained_from_its_opener(markers_are_tokens):
    hermes = parsers.FORMATS["hermes"]
    vocabulary, spec = speller(hermes, markers_are_tokens), GrammarSpec(SCHEMAS, prose=True)
    assert vocabulary.accepts(spec, "One <b>moment</b>.\n" + write_calls(hermes, [("ping", {})]))
    assert not vocabulary.accepts(spec, "One moment.\n" + write_calls(hermes, [("ping", {"a": 1})]))


def test_a_model_that_turns_to_prose_after_a_call_can_stop():
    hermes = parsers.FORMATS["hermes"]
    vocabulary, call = speller(hermes, False), write_calls(hermes, [("ping", {})])
    assert vocabulary.accepts(GrammarSpec(SCHEMAS), call + "\n") and vocabulary.accepts(
        GrammarSpec(SCHEMAS), call + "\n\nThe"
    )
    assert not vocabulary.accepts(GrammarSpec(SCHEMAS), call + "\nThe rest")
    assert vocabulary.accepts(GrammarSpec(SCHEMAS, prose=True), f"{call}\nThe rest\n{call}\n{call}")
    assert not vocabulary.accepts(GrammarSpec(SCHEMAS), "\n".join([call] * 33))


@pytest.mark.parametrize("name", ["qwen-xml", "gemma4", "pythonic", "hermes"])
def test_a_date_has_only_ascii_digits(name):
    format, spec = (
        parsers.FORMATS[name],
        GrammarSpec({"f": {"properties": {"day": {"type": "string", "format": "date"}}}}),
    )
    good, bad = (write_calls(format, [("f", {"day": day})]) for day in ("2030-01-11", "٢٠٣٠-01-11"))
    assert speller(format, True).accepts(spec, good) and not speller(format, True).accepts(spec, bad)


def test_whitespace_is_bounded():
    hermes = parsers.FORMATS["hermes"]
    vocabulary, text = speller(hermes, True), write_calls(hermes, [("label", {"a": 1, "b": 2})])
    assert vocabulary.accepts(GrammarSpec(SCHEMAS), "\n\n" + text.replace('1, "b": 2', '1,"b":2'))
    assert not vocabulary.accepts(GrammarSpec(SCHEMAS), text.replace("1, ", "1,  "))
    assert not vocabulary.accepts(GrammarSpec(SCHEMAS), "\n" * 9 + text)


def test_what_a_grammar_cannot_express_is_given_up_alone():
    properties = {
        "odd": {"type": "string", "pattern": "^(?!x)", "maxLength": 5},
        "code": {"type": "string", "pattern": "^a+$", "not": {"const": "aa"}},
        "pair": {"type": "array", "items": [{"type": "integer"}], "additionalItems": False, "uniqueItems": True},
        "pattern": {"$ref": "#/properties/code"},
    }
    kept = expressible_schema({"type": "object", "properties": properties})
    assert json.loads(json.dumps(kept["properties"])) == {
        "odd": {"type": "string", "maxLength": 5},
        "code": {"type": "string", "pattern": "^a+$"},
        "pair": {"type": "array", "items": False, "prefixItems": [{"type": "integer"}]},
        "pattern": {"$ref": "#/$defs/d0"},
    }


@pytest.mark.parametrize("name", ["qwen-xml", "gemma4", "pythonic", "hermes"])
def test_an_impossible_schema_does_not_take_the_other_tools_with_it(name):
    format = parsers.FORMATS[name]
    odd = {"properties": {"a": {"enum": ["a\x7f\x00"]}, "b": {"type": "integer", "minimum": 2, "maximum": 1}}}
    vocabulary, spec = speller(format, True), GrammarSpec({"odd": odd, "ping": SCHEMAS["ping"]})
    assert vocabulary.accepts(spec, write_calls(format, [("odd", {}), ("ping", {})]))
    assert not vocabulary.accepts(spec, write_calls(format, [("ping", {"a": 1})]))


@pytest.mark.parametrize("name", ["qwen-xml", "glm", "deepseek-dsml", "gemma4", "pythonic", "hermes"])
def test_every_syntax_takes_the_same_undeclared_keys(name):
    format, number = parsers.FORMATS[name], {"type": "integer"}
    invites = {"type": "object", "properties": {"size": number}, "additionalProperties": True}
    nested = {"properties": {"map": {"type": "object", "properties": {}}, "options": invites}}
    spec = GrammarSpec(
        {"open": invites, "nested": nested, "closed": {"properties": {"size": number}}, "bare": {"properties": {}}}
    )

    def accepts(tool, arguments):
        return speller(format, True).accepts(spec, write_calls(format, [(tool, arguments)]))

    assert accepts("open", {"size": 1, "sizes": "a"}) and accepts("open", {"siz": "a"})
    assert accepts("nested", {"map": {"Content-Type": "a"}, "options": {"size": 1, "width": 2}})
    assert accepts("bare", {}) and not accepts("bare", {"size": 1})
    assert not accepts("closed", {"size": 1, "width": 2})
    assert not accepts("open", {"size": "large"}) and not accepts("nested", {"options": {"size": "large"}})


def test_among_many_tools_only_the_inexpressible_one_is_loosened():
    tools = {f"t{at}": {"properties": {"a": {"pattern": "^(?!x)" if at == 7 else "^x"}}} for at in range(20)}
    patterns = [schema["properties"]["a"].get("pattern") for schema in expressible_arguments(tools).values()]
    assert patterns == ["^x"] * 7 + [None] + ["^x"] * 12


@pytest.mark.parametrize("name", ["qwen-xml", "gemma4", "pythonic", "hermes"])
def test_any_junk_for_a_schema_gives_a_grammar(name):
    rng, vocabulary = random.Random(3), speller(parsers.FORMATS[name], True)
    for _ in range(60):
        schema = {"properties": {"a": junk(rng), "b": junk(rng)}, rng.choice(KEYWORDS): junk(rng)}
        assert not vocabulary.matcher(GrammarSpec({"odd": schema})).is_error(), schema
