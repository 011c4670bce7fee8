"""A grammar and a reader come from one declaration, and must agree with each other and with the schema."""

import json
import random
import re
from functools import cache

import jsonschema
import numpy
import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import parsers
from engine_adapter.local.vocabulary import Vocabulary
from parsers.detection.detect import spellings
from parsers.events import Damaged
from parsers.format_markers import markers_of
from parsers.writing.grammar import GrammarSpec, announces_calls, build_grammar
from parsers.writing.layout import answer_span, write_calls
from parsers.writing.schemas import expressible_arguments, expressible_schema
from proxy.prompting.server_codec import token_shapes
from tests.parsers.support import decoded

SPELLINGS = [
    pytest.param(spelled, id=f"{format.name}-{at}")
    for format in parsers.FORMATS.values()
    for at, spelled in enumerate(spellings(format))
    if not (format.name == "qwen-xml" and at)
]
NODE = {
    "type": "object",
    "properties": {"label": {"type": "string"}, "children": {"type": "array", "items": {"$ref": "#/$defs/Node"}}},
    "required": ["label"],
}
SCHEMAS = {
    "plant": {
        "type": "object",
        "properties": {
            "bed": {"type": "string", "enum": ["north", "07"]},
            "code": {"type": "string", "pattern": "^[A-Z]{2}-\\d+$"},
            "count": {"type": "integer", "minimum": 1, "maximum": 50},
            "note": {"anyOf": [{"type": "string", "maxLength": 12}, {"type": "null"}]},
            "point": {"type": "array", "prefixItems": [{"type": "number"}, {"type": "boolean"}], "items": False},
        },
        "required": ["bed", "count"],
    },
    "plant_tree": {"type": "object", "properties": {"root": {"$ref": "#/$defs/Node"}}, "$defs": {"Node": NODE}},
    "label": {"type": "object", "additionalProperties": {"oneOf": [{"type": "integer"}, {"const": True}]}},
    "ping": {"type": "object", "properties": {}, "additionalProperties": False},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]


class Speller:
    """A vocabulary of bytes and, if asked, the format's markers."""

    def __init__(self, format, markers_are_tokens):
        self.format = format
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        self.tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        shapes = {shape for text in markers_of(format).texts for shape in token_shapes(text) if markers_are_tokens}
        tokens = sorted(shape for shape in shapes if not any(other != shape and other in shape for other in shapes))
        self.tokenizer.add_special_tokens(tokens)
        self.ids = {token: self.tokenizer.token_to_id(token) for token in tokens}
        self.size = self.tokenizer.get_vocab_size()
        self.guidance = Vocabulary(self.tokenizer, self.size).for_grammars

    def matcher(self, spec):
        matcher = LLMatcher(self.guidance, build_grammar(self.format, spec, self.ids), log_level=0)
        assert not matcher.get_error()
        return matcher

    def accepts(self, spec, text):
        matcher = self.matcher(spec)
        return matcher.consume_tokens(self.tokenizer.encode(text).ids) and matcher.is_accepting()

    def walk(self, matcher, rng):
        """Random tokens, with a pull toward whatever ends a value. None if the walk gets too long."""
        ids = []
        while len(ids) < 600:
            bits = numpy.unpackbits(numpy.frombuffer(matcher.compute_bitmask(), numpy.uint8), bitorder="little")
            allowed = numpy.flatnonzero(bits[: self.size]).tolist()
            if matcher.is_accepting() and (not allowed or rng.random() < 0.7):
                return self.tokenizer.decode(ids, skip_special_tokens=False)
            exit = self.tokenizer.encode(rng.choice(self.exits)).ids
            leaves = len(allowed) > 8 and rng.random() < 0.3 and matcher.validate_tokens(exit) == len(exit)
            step = exit if leaves else [rng.choice(allowed)]
            assert matcher.consume_tokens(step), matcher.get_error()
            ids += step
        return None

    @property
    def exits(self):
        body = self.format.calls[0].call.body
        quote = getattr(body, "quote", None)
        return ['"', "'", ":", "=", getattr(body, "closer", "]"), quote if isinstance(quote, str) else "}"]


speller = cache(Speller)


def is_ambiguous(text, format):
    """No grammar can keep a free object from repeating a key, or a JSON string from spelling its value's closer."""
    closer = re.escape(getattr(format.calls[0].call.body, "closer", "").strip())
    return re.search(r'[{,] ?("[^"]*"):.*, ?\1:', text) or (closer and re.search(f': ?"[^"]*{closer}[^"]*"}}', text))


def check_walks(format, markers_are_tokens, count=15):
    words, rng = speller(format, markers_are_tokens), random.Random(5)
    start = words.matcher(GrammarSpec(SCHEMAS))
    texts = [text for _ in range(count) if (text := words.walk(start.deep_copy(), rng))]
    assert len(texts) > count // 3
    for text in texts:
        session = parsers.open_session(format, TOOLS)
        events = session.feed(text) + session.finalize("stop")
        if any(isinstance(event, Damaged) for event in events) and is_ambiguous(text, format):
            continue
        message = decoded(parsers.collect(events))
        assert message["tool_calls"] and re.fullmatch(r"[A-Za-z`#*-]{0,8}", message["content"] or ""), text
        for call in message["tool_calls"]:
            jsonschema.validate(call["arguments"], SCHEMAS[call["name"]])


@pytest.mark.parametrize("markers_are_tokens", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize("format", SPELLINGS)
def test_a_random_walk_reads_back_as_valid_calls(format, markers_are_tokens):
    check_walks(format, markers_are_tokens)


@pytest.mark.parametrize("format", SPELLINGS)
def test_it_takes_what_is_demanded_and_nothing_else(format):
    words, answer = speller(format, True), answer_span(format)
    lead = (answer.opener + answer.closer) * format.always_answers
    good = ("plant", {"bed": "07", "code": "AB-1", "count": 3, "note": "a </b> 'c'", "point": [1.5, True]})
    one, two = (lead + write_calls(format, calls) for calls in ([good], [good, ("ping", {})]))
    one, prose = one.removesuffix("<|call|>"), answer.opener + "No need." + answer.closer
    assert words.accepts(GrammarSpec(SCHEMAS), one)
    assert words.accepts(GrammarSpec(SCHEMAS), two) == (format.calls[0].separator is not None)
    assert not words.accepts(GrammarSpec(SCHEMAS, parallel=False), two)
    assert not words.accepts(GrammarSpec({"ping": SCHEMAS["ping"]}), one)
    assert not words.accepts(GrammarSpec(SCHEMAS), one.replace("3", "300"))
    assert not words.accepts(GrammarSpec(SCHEMAS), prose)
    assert not words.accepts(GrammarSpec(SCHEMAS), "")

    either = GrammarSpec(SCHEMAS, answer_schema={"type": "array"})
    assert words.accepts(either, one) and words.accepts(either, answer.opener + "[1, 2]" + answer.closer)
    assert not words.accepts(either, prose)
    assert words.accepts(GrammarSpec(prose=True), prose) and not words.accepts(GrammarSpec(prose=True), one)
    if announces_calls(format):
        free = GrammarSpec(SCHEMAS, prose=True)
        assert words.accepts(free, prose) and words.accepts(free, one)
        assert not words.accepts(free, one.replace("3", "300"))


@pytest.mark.parametrize("markers_are_tokens", [True, False])
def test_under_auto_a_call_is_constrained_from_its_opener(markers_are_tokens):
    hermes = parsers.FORMATS["hermes"]
    words, spec = speller(hermes, markers_are_tokens), GrammarSpec(SCHEMAS, prose=True)
    assert words.accepts(spec, "One <b>moment</b>.\n" + write_calls(hermes, [("ping", {})]))
    assert not words.accepts(spec, "One moment.\n" + write_calls(hermes, [("ping", {"a": 1})]))


def test_a_model_that_turns_to_prose_after_a_call_can_stop():
    hermes = parsers.FORMATS["hermes"]
    words, call = speller(hermes, False), write_calls(hermes, [("ping", {})])
    assert words.accepts(GrammarSpec(SCHEMAS), call + "\n") and words.accepts(GrammarSpec(SCHEMAS), call + "\n\nThe")
    assert not words.accepts(GrammarSpec(SCHEMAS), call + "\nThe rest")
    assert words.accepts(GrammarSpec(SCHEMAS, prose=True), f"{call}\nThe rest\n{call}\n{call}")
    assert not words.accepts(GrammarSpec(SCHEMAS), "\n".join([call] * 33))


def test_whitespace_is_bounded():
    hermes = parsers.FORMATS["hermes"]
    words, text = speller(hermes, True), write_calls(hermes, [("label", {"a": 1, "b": 2})])
    assert words.accepts(GrammarSpec(SCHEMAS), "\n\n" + text.replace('1, "b": 2', '1,"b":2'))
    assert not words.accepts(GrammarSpec(SCHEMAS), text.replace("1, ", "1,  "))
    assert not words.accepts(GrammarSpec(SCHEMAS), "\n" * 9 + text)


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
    words, spec = speller(format, True), GrammarSpec({"odd": odd, "ping": SCHEMAS["ping"]})
    assert words.accepts(spec, write_calls(format, [("odd", {}), ("ping", {})]))
    assert not words.accepts(spec, write_calls(format, [("ping", {"a": 1})]))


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


KEYWORDS = ["type", "properties", "required", "items", "prefixItems", "additionalProperties", "patternProperties"]
KEYWORDS += [
    "anyOf",
    "allOf",
    "oneOf",
    "enum",
    "const",
    "$ref",
    "pattern",
    "format",
    "minimum",
    "minLength",
    "maxItems",
]


def junk(rng, depth=3):
    if depth and rng.random() < 0.6:
        if rng.random() < 0.3:
            return [junk(rng, depth - 1) for _ in range(rng.randrange(3))]
        return {key: junk(rng, depth - 1) for key in rng.sample(KEYWORDS, 3)}
    return rng.choice([None, True, False, -1, 2, 0.5, "", "string", "object", "array", "(", "#", "#/required", []])


@pytest.mark.parametrize("name", ["qwen-xml", "gemma4", "pythonic", "hermes"])
def test_any_junk_for_a_schema_gives_a_grammar(name):
    rng, words = random.Random(3), speller(parsers.FORMATS[name], True)
    for _ in range(60):
        schema = {"properties": {"a": junk(rng), "b": junk(rng)}, rng.choice(KEYWORDS): junk(rng)}
        assert not words.matcher(GrammarSpec({"odd": schema})).is_error(), schema
