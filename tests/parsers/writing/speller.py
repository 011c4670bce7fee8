"""Trying grammars out: tools to call, random schemas, and a small vocabulary to match or walk a grammar with."""

import random
import re
from functools import cache

import jsonschema
import numpy
import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import parsers
from engine_adapter.local.constraints.vocabulary import ModelVocabulary
from parsers.detection.detect import spellings
from parsers.events import Damaged
from parsers.format_markers import markers_of
from parsers.writing.grammar import GrammarSpec, build_grammar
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
        self.guidance = ModelVocabulary(self.tokenizer, self.size).for_grammars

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
    vocabulary, rng = speller(format, markers_are_tokens), random.Random(5)
    start = vocabulary.matcher(GrammarSpec(SCHEMAS))
    texts = [text for _ in range(count) if (text := vocabulary.walk(start.deep_copy(), rng))]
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


KEYWORDS = ["type", "properties", "required", "items", "prefixItems", "additionalProperties", "patternProperties"]
KEYWORDS += ["anyOf", "allOf", "oneOf", "enum", "const", "$ref"]
KEYWORDS += ["pattern", "format", "minimum", "minLength", "maxItems"]


def junk(rng, depth=3):
    if depth and rng.random() < 0.6:
        if rng.random() < 0.3:
            return [junk(rng, depth - 1) for _ in range(rng.randrange(3))]
        return {key: junk(rng, depth - 1) for key in rng.sample(KEYWORDS, 3)}
    return rng.choice([None, True, False, -1, 2, 0.5, "", "string", "object", "array", "(", "#", "#/required", []])
