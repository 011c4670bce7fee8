"""Tools whose schemas use all that a grammar can hold, and ways to try the GBNF of a forced call."""

import json
from functools import lru_cache

import jsonschema_rs
from llguidance import LLMatcher, grammar_from

import parsers
from parsers.schema.special_keywords import LARK_KEYWORD
from parsers.writing.call_prefix import force_call
from parsers.writing.layout import write_calls
from tests.parsers.support import decoded
from tests.parsers.writing.speller import SCHEMAS as BASIC
from tests.parsers.writing.speller import speller

EDIT_GRAMMAR = r"""
start: "BEGIN" LF change+ "END" LF?  // A patch, as coding agents have.
change: "FILE " name LF line* -> edit
      | "DROP " name LF
name: /(.+)/
line: ("+" | "-") /(.*)/ LF

%import common.LF
"""
EDIT = "BEGIN\nFILE a b.py\n-print(\"é\\n\")\n+\tx = '<b>'\nDROP c\nEND"

ARITHMETIC = """
?start: sum
sum: sum ("+" | "-") product | product
product: atom "*" product
    | atom
atom: INT | "(" sum ")" | "pi"i | "a".."c" ~ 2..3
%import common (INT, WS_INLINE)
%ignore WS_INLINE
"""


def one_of(schema, key="input"):
    return {"type": "object", "properties": {key: schema}, "required": [key], "additionalProperties": False}


def following(grammar):
    return one_of({"type": "string", LARK_KEYWORD: grammar})


_TERM = {"$ref": "#/$defs/Term"}
_OPERATIONS = [
    {"type": "object", "properties": {"op": {"const": sign}, "left": _TERM, "right": _TERM}, "required": ["op", "left"]}
    for sign in "+-*/"
]
SCHEMAS = BASIC | {
    "book": {
        "type": "object",
        "properties": {
            "days": {"type": "integer", "minimum": 1, "maximum": 7},
            "share": {"type": "number", "exclusiveMinimum": -0.25, "maximum": 12.5},
            "at": {"type": "string", "format": "date-time"},
            "tag": {"type": "string", "pattern": "^[a-f]+$", "minLength": 2, "maxLength": 4},
            "seats": {"type": "array", "items": {"enum": ["a\\b", 2, None]}, "minItems": 1, "maxItems": 3},
            "notes": {"type": "string"},
        },
        "required": ["days"],
    },
    "sum": one_of(_TERM, "term") | {"$defs": {"Term": {"anyOf": [*_OPERATIONS, {"type": "number"}]}}},
    "keep": one_of({"type": "object"}, "anything"),
    "edit": following(EDIT_GRAMMAR),
}
CALLS = [
    ("plant", {"point": [1.5, True], "count": 3, "note": "a </b> 'c'", "code": "AB-1", "bed": "07"}),
    ("plant_tree", {"root": {"label": "a", "children": [{"children": [{"label": "é🦩"}], "label": "b"}]}}),
    ("label", {"a_b": 1, "c": True}),
    ("ping", {}),
    ("book", {"notes": '<<a "b"\n\\', "days": 7, "share": -0.2, "at": "2030-01-31T08:00:00Z", "seats": ["a\\b", None]}),
    ("sum", {"term": {"op": "*", "left": {"op": "-", "left": 1e-07, "right": -2}}}),
    ("keep", {"anything": {"a": [1, {"b": [None, "c"]}], "d": {}}}),
    ("edit", {"input": EDIT}),
]
BAD_CALLS = [
    ("book", {"days": 30}),
    ("book", {"days": 1, "share": -0.25}),
    ("book", {"days": 1, "tag": "abcde"}),
    ("book", {"days": 1, "seats": []}),
    ("book", {"notes": "a", "days": 0}),
    ("book", {"notes": "a"}),
    ("plant", {"bed": "south", "count": 1}),
    ("sum", {"term": {"op": "*", "left": {"op": "%", "left": 1}}}),
    ("edit", {"input": EDIT.replace("-print", "print")}),
    ("other", {}),
]


def forced(format, tools, earlier=()):
    return force_call(format, tools, earlier, with_schema=False, with_grammar=True)


def rest_of(format, prefix, calls):
    """What the model would write after the lead. The engine writes the stop token."""
    text = write_calls(format, calls).removesuffix("<|call|>")
    return text.removeprefix(prefix.lead)


def matcher_of(format, prefix):
    return _compiled(format, prefix.grammar).deep_copy()


@lru_cache(maxsize=4)
def _compiled(format, grammar):
    matcher = LLMatcher(speller(format, False).guidance, grammar_from("gbnf", grammar), log_level=0)
    assert not matcher.get_error()
    return matcher


def accepts(format, prefix, calls):
    matcher, text = matcher_of(format, prefix), rest_of(format, prefix, calls)
    return matcher.consume_tokens(speller(format, False).tokenizer.encode(text).ids) and matcher.is_accepting()


def read_valid_call(format, text, schemas):
    tools = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in schemas.items()]
    session = parsers.open_session(format, tools)
    message = decoded(parsers.collect(session.feed(text) + session.finalize("stop")))
    assert len(message["tool_calls"]) == 1 and not message["content"], text
    (call,) = message["tool_calls"]
    # The validator takes no half of a surrogate pair, which an escape can spell.
    arguments = json.loads(json.dumps(call["arguments"], ensure_ascii=False).encode(errors="replace"))
    assert jsonschema_rs.is_valid(schemas[call["name"]], arguments), text
    return call
