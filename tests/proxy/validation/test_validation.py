"""No schema and no value may take a check past its bounds, and valid calls still pass."""

import json
import random
import re
import subprocess
import threading

import pytest

import parsers
from parsers.writing.scalars import STRING_FORMATS
from parsers.writing.schemas import expressible_schema
from proxy.dialects.flat_tools import FlatTools, ToolGrammar
from proxy.errors import ApiError
from proxy.request import Tool
from proxy.validation.cost import cost_of
from proxy.validation.lark_keyword import FollowsGrammar
from proxy.validation.validator import TOO_COSTLY, compile_schema
from tests.parsers.writing.gbnf_support import (
    ARITHMETIC,
    EDIT,
    EDIT_GRAMMAR,
    SCHEMAS,
    following,
    forced,
    matcher_of,
    one_of,
)
from tests.parsers.writing.speller import speller
from tests.proxy.rig import call

TERM = {"$ref": "#/$defs/Term"}


def checking(schema):
    return compile_schema(schema, "the tool", "tools")


def operations(term=TERM, **more):
    """The discriminator comes last, so each branch goes all the way down before it fails."""
    return [{"type": "object", "properties": {"left": term, "op": {"const": sign}}, **more} for sign in "+-*/"]


def terms(term):
    return {**TERM, "$defs": {"Term": term}}


def nested(depth, leaf):
    return '{"op": "/", "left": ' * depth + json.dumps(leaf) + "}" * depth


def layers(count):
    steps = {f"d{at}": {"anyOf": operations({"$ref": f"#/$defs/d{at + 1}"})} for at in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": steps | {f"d{count}": {"type": "number"}}}


NUMBER = {"type": "number"}
RECURSIVE = {
    "anyOf": terms({"anyOf": [*operations(), NUMBER]}),
    "oneOf": terms({"oneOf": [*operations(), NUMBER]}),
    "allOf": terms({"type": ["object", "number"], "allOf": [{"properties": {"left": TERM}}] * 4}),
    "if": terms({"if": operations()[3], "then": operations()[3], "else": NUMBER}),
    "unevaluated": terms({"anyOf": [*operations(unevaluatedProperties=False), NUMBER]}),
}
COSTLY = {
    "layers": (layers(30), nested(30, "x")),
    "unique": ({"uniqueItems": True}, json.dumps([10**30 + at for at in range(20_000)])),
    "counted": ({"pattern": "(a|b)*a(a|b){2000}c"}, json.dumps("aab" * 50_000)),
    "pattern": ({"pattern": "(?=.*b)(?=.*c)a"}, json.dumps("a" * 500_000)),
}


@pytest.mark.parametrize("name", RECURSIVE)
def test_a_deep_call_gets_the_right_verdict(name):
    check = checking(RECURSIVE[name])
    assert not check.is_quick(nested(2, 1))
    assert check(nested(200, 1)) is None
    assert check(nested(200, "x")) not in (None, TOO_COSTLY)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("name", COSTLY)
def test_a_costly_check_runs_elsewhere_and_ends(name):
    schema, text = COSTLY[name]
    assert not checking(schema).is_quick(text)
    fault = checking(schema)(text)
    assert fault == TOO_COSTLY or (fault is None) == (name == "unique")


def test_a_usual_check_starts_no_process(monkeypatch):
    monkeypatch.delattr(subprocess, "run")
    book, plant = checking(SCHEMAS["book"]), checking(SCHEMAS["plant"])
    assert book('{"days": 3, "tag": "ab"}') is None and plant('{"bed": "07", "count": 1, "code": "AB-1"}') is None
    assert book('{"days": 30}') == "30 is greater than the maximum of 7"
    assert checking(SCHEMAS["plant_tree"])('{"root": {"label": "a", "children": [{"label": "b"}]}}') is None
    assert checking(one_of({"type": "string"}))(json.dumps({"input": "x = [1, 2]\n" * 20_000})) is None


@pytest.mark.parametrize(
    "schema",
    [{"$ref": "other.json"}, {"pattern": "("}, {"minimum": "1"}],
)
def test_an_invalid_schema_is_refused(schema):
    with pytest.raises(ApiError, match="cannot be used"):
        checking(schema)


def custom(definition, syntax="lark"):
    toolbox = FlatTools()
    toolbox.add_custom("edit", None, ToolGrammar(syntax=syntax, definition=definition))
    (tool,) = toolbox.tools
    assert "x-lark" not in str(tool.parameters)
    check = checking(tool.enforced or tool.parameters)
    return lambda text: check(json.dumps({"input": text}))


def test_a_custom_tool_must_follow_its_grammar():
    check = custom(EDIT_GRAMMAR)
    assert check(EDIT) is None and check(EDIT.replace("DROP", "+a line\n" * 5000 + "DROP")) is None
    assert check(EDIT.replace("DROP", "LOSE")) == "the input leaves its grammar in the line 'LOSE c'"
    assert check(EDIT.removesuffix("END")) == "the input ends before its grammar does"
    assert check(EDIT + "\nmore") and check(7)
    assert custom(r"\d+", "regex")("12") is None and custom(r"\d+", "regex")("12a")


@pytest.mark.parametrize(
    ("regex", "good", "bad"),
    [
        (r"\w+", "été", "é t"),
        (r"\w+", "été" * 5000, "été" * 5000 + " "),
        (r"\W", "-", "é"),
        ("[[:alpha:]]+", "abc", "a:"),
        ("(?s).+", "a\nb", ""),
        ("[a-z&&[^b]]+", "ac", "ab"),
        ("a|b", "b", "ab"),
        ("a", "a", "a\n"),
        (r"(?!b)\w", "a", "b"),
    ],
    ids=lambda text: text[:16],
)
def test_a_custom_tools_regex_is_in_rusts_syntax(regex, good, bad):
    check = custom(regex, "regex")
    assert check(good) is None and check(bad) not in (None, TOO_COSTLY)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[\w-.]+$", "a-b.c", "a/b"),
        (r"^[a-\d]+$", "a-1", "b"),
        (r"^(?!x)[.-\s]+$", "- .", ","),
        (r"^[\\w-z]+$", "x", "-"),
        (r"^{[a-c]{2}}$", "{ab}", "ab"),
        (r"^\<a{,2}\>\Z", "<aa>", "<aaa>"),
        (r"^\p{Lu}[{-}]$", "É|", "É-"),
    ],
)
def test_a_pattern_may_be_written_as_javascript_or_python_allows(pattern, good, bad):
    values, names = checking({"pattern": pattern}), checking({"patternProperties": {pattern: False}})
    assert values(json.dumps(good)) is None and values(json.dumps(bad))
    assert names(json.dumps({bad: 1})) is None and names(json.dumps({good: 1}))
    assert ("pattern" in expressible_schema({"type": "string", "pattern": pattern})) == ("(?!" not in pattern)


@pytest.mark.parametrize("name", ["Page[Item]", "Größe", "a b", "50%", "List<T>"])
def test_a_reference_need_not_be_escaped(name):
    check = checking({"properties": {"const": {"$ref": f"#/$defs/{name}"}}, "$defs": {name: {"type": "integer"}}})
    assert check('{"const": 1}') is None and check('{"const": "x"}')


def test_data_that_looks_like_a_schema_is_not_respelled():
    data = {"pattern": "{", "$ref": "#/a b"}
    assert checking({"const": data})(json.dumps(data)) is None


@pytest.mark.parametrize(
    ("format", "good"),
    [
        ("date", "2024-02-29"),
        ("time", "10:00:00Z"),
        ("date-time", "2024-02-29T10:00:00+01:00"),
        ("duration", "P1DT2H"),
        ("email", "ana@example.org"),
        ("hostname", "a--b.example.org"),
        ("ipv4", "10.0.0.1"),
        ("ipv6", "fe80::1"),
        ("ipv6", "::2:3:4:5:6:7:8"),
        ("uri", "file:///etc/hosts"),
        ("uri", "http://ana@[::1]?a"),
        ("uri", "https://example.org:8/a%20b?c=d#e"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000"),
    ],
)
def test_a_format_is_enforced_and_a_grammar_can_write_it(format, good):
    check = compile_schema({"type": "string", "format": format}, "the tool", "tools", every_format=True)
    assert check(json.dumps(good)) is None and check('"next Tuesday"')
    assert re.fullmatch(STRING_FORMATS[format], good) and not re.fullmatch(STRING_FORMATS[format], "next Tuesday")


@pytest.mark.parametrize("name", ["duration", "ipv6", "uri"])
def test_what_our_grammar_for_a_format_writes_is_valid(name):
    format, schema, rng = parsers.FORMATS["harmony"], one_of({"type": "string", "format": name}), random.Random(3)
    start, vocabulary = matcher_of(format, forced(format, {"f": schema})), speller(format, False)
    check = compile_schema(schema, "the tool", "tools", every_format=True)
    texts = [text for _ in range(100) if (text := vocabulary.walk(start.deep_copy(), rng)) and "\\u" not in text]
    assert len(texts) > 2 and [text for text in texts if check(text)] == []


@pytest.mark.parametrize(
    ("schema", "is_enforced"),
    [
        ({"format": "date"}, True),
        ({"format": "uri"}, False),
        ({"format": "uri", "$schema": "http://json-schema.org/draft-07/schema#"}, True),
        ({"format": "file-path"}, False),
    ],
)
def test_otherwise_a_format_is_enforced_if_every_server_can_enforce_it_or_the_draft_asks(schema, is_enforced):
    assert bool(checking(schema)('"next Tuesday"')) == is_enforced


@pytest.mark.parametrize(
    "definition", ["start: missing", "%import other.A\nstart: A", 'start: s\ns: s s | s s s | "a"']
)
def test_a_grammar_that_cannot_be_compiled_or_afforded_is_not_enforced(definition):
    assert custom(definition)("a" * 5000 + "b") is None


@pytest.mark.parametrize("definition", [EDIT_GRAMMAR, ARITHMETIC], ids=["edit", "arithmetic"])
def test_what_our_reading_of_a_grammar_writes_llguidance_accepts(definition):
    format, tools, rng = parsers.FORMATS["harmony"], {"f": following(definition)}, random.Random(2)
    prefix, vocabulary = forced(format, tools), speller(format, False)
    start, keyword = matcher_of(format, prefix), FollowsGrammar({}, definition, [])
    # An escape by number could spell any character, so our reading is looser there.
    texts = [text for _ in range(200) if (text := vocabulary.walk(start.deep_copy(), rng)) and "\\u" not in text]
    assert len(texts) > 2
    for text in texts:
        keyword.validate(json.loads(text)["input"])


async def test_the_event_loop_never_waits_for_a_child(raw, monkeypatch):
    threads, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *a, **k: threads.append(threading.current_thread()) or run(*a, **k))
    schema, value = RECURSIVE["anyOf"], nested(9, 1)
    tools = [Tool("compute", parameters=schema, strict=True)]
    assert (await raw.ask(call("compute", nested(9, "x")), value, tools=tools)).calls == [("compute", value)]
    assert (await raw.ask(value, output_schema=schema, tools=[], thinking=False)).content == value
    assert len(threads) == 3 and threading.current_thread() not in threads


@pytest.mark.timeout(60)
def test_a_count_that_never_closes_is_priced_in_one_pass():
    assert cost_of({"pattern": "a{" + "1" * 1_000_000}).states > 1_000_000


def test_a_schema_that_only_the_child_compiles_is_blamed_itself():
    assert "schema itself" in checking({"unevaluatedProperties": False, "pattern": "("})("{}")


@pytest.mark.parametrize("saved", ["\ufeff{}\n{}", "{}\r\n{}\r\n"], ids=["byte-order mark", "CRLF"])
def test_a_grammar_holds_however_its_file_was_saved(saved):
    check = custom(saved.format('start: "wait " DAYS', "DAYS: /[1-7]/"))
    assert check("wait 3") is None and check("wait 30")
