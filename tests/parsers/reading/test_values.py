"""A call has the arguments and the name that the model meant, or it is damaged. The examples are model-written."""

import json
import random

import pytest

import parsers
from parsers.declaration import CallSyntax, Format, Section, TagsBody
from parsers.events import Arguments, Damaged, Note
from parsers.reading.recheck import recheck_call
from parsers.writing.layout import write_calls
from tests.parsers.support import FORMATS, decoded, events_of, every_format, parse, parse_every_way, random_cut, tool

TOOLS = [
    tool("save", ["path"], path="string", body="string", size="integer", tags="array", extra="object"),
    tool("relay", ["arguments"], arguments="object", path="string"),
    tool("ping"),
]
NESTED = Format(
    "nested", calls=(Section(CallSyntax('<use name="{name}">', TagsBody("<{key}>", "</{key}>"), "</use>")),)
)
QUOTE = '<|"|>'
DAMAGED = None


def minimax(*parameters, name="save"):
    written = "".join(f'<parameter name="{key}">{value}</parameter>\n' for key, value in parameters)
    return "minimax", f'<minimax:tool_call>\n<invoke name="{name}">\n{written}</invoke>\n</minimax:tool_call>'


def qwen(body, opener="<function=save>"):
    return "qwen-xml", f"<tool_call>\n{opener}\n{body}\n</function>\n</tool_call>"


def glm(body):
    return "glm", f"<tool_call>save<arg_key>path</arg_key>{body}</tool_call>"


def gemma(members, name="save"):
    return "gemma4", f"<|tool_call>call:{name}{{{members}}}<tool_call|>"


def hermes(arguments, name="save"):
    return "hermes", f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def check(format, text, arguments, name="save"):
    calls = decoded(parse_every_way(format, text, TOOLS))["tool_calls"]
    assert json.dumps(calls) == json.dumps([] if arguments is DAMAGED else [{"name": name, "arguments": arguments}])
    assert any(isinstance(event, Damaged) for event in events_of(format, [text], TOOLS)) == (arguments is DAMAGED)


@pytest.mark.parametrize(
    "value",
    [
        '<parameter name="path">a</parameter>',
        "<parameter>\n  <salt/>\n</parameter>\n",
        '<parameter name="size">1</parameter>\n<parameter name="body">2</parameter>',
        '<parameter name="a" value="b"/><parameter name="c"><parameter name="d">1</parameter></parameter>',
        minimax(("path", "x"))[1],
        'Open it with <parameter name="body"> first.',
    ],
)
def test_a_value_keeps_its_own_tags(value):
    check(*minimax(("path", value), ("size", 2)), {"path": value, "size": 2})


@pytest.mark.parametrize(
    "written",
    [
        minimax(("path", "a</parameter>")),
        minimax(("path", '<parameter name="path">a')),
        minimax(("path", 'x<parameter name="a">1</parameter><parameter name="b">')),
        minimax(("path", "It ends in </parameter>\n</invoke>\n</minimax:tool_call> and stops.")),
        minimax(("path", "a</parameter> as in " + minimax(("path", "quoted"))[1])),
        minimax(("path", "a"), ("tags", '["x</parameter><parameter name="body">y"]')),
        qwen("<parameter=path>\na\n</parameter>\n</parameter>"),
        qwen("<parameter=path>\na\n</path>\n<parameter=size>\n1\n</parameter>"),
        qwen("<parameter=path>\na\n</param>"),
        glm("<arg_value><arg_value>a</arg_value>"),
        glm("<value>a</arg_value>"),
        glm("<arg_value>a</arg_value>other</arg_key><arg_value>b</arg_value>"),
        gemma(f"path:{QUOTE}{QUOTE}a{QUOTE}{QUOTE}"),
        gemma(f"path:{QUOTE}a{QUOTE}}}<tool_call|> ends it{QUOTE}"),
        gemma(f"path:{QUOTE}a{QUOTE},key:part:1"),
        ("pythonic", "[save(path='a' + 'b')]"),
        ("pythonic", "[save(path='a'.upper(), body='b')]"),
        hermes('{"path": "a", "path": "b"}'),
        hermes('{"path": "a", "extra": {"k": 1, "k": true}}'),
        (NESTED, '<use name="save"><path>a</path><extra><room>hall</room><room>loft</room></extra></use>'),
    ],
)
def test_an_uncertain_reading_is_damage(written):
    check(*written, DAMAGED)


@pytest.mark.parametrize(
    ("written", "more"),
    [
        (minimax(("path", "a"), ("size", "2</parameter>")), {"size": 2}),
        (minimax(("path", "a"), ("size", '<parameter name="size">2')), {"size": 2}),
        (minimax(("path", "a"), ("tags", r"[\"x\", \"y\"]")), {"tags": ["x", "y"]}),
        (glm("\na</arg_value>"), {}),
        (("pythonic", "[save(path='a', body='grep 'x' ./src')]"), {"body": "grep 'x' ./src"}),
        (qwen("<parameter=path>\na\n<parameter=body>\n<b>x</b>"), {"body": "<b>x</b>"}),
        (qwen("<parameter=path>\na\n</parameter>", "<function save>"), {}),
        (qwen("<parameter=path>\na\n</parameter>", '<function name="save">'), {}),
        (hermes('{"path":\u00a0"a",\u3000"body"\u2028:\x1c"\u00a0"}'), {"body": "\u00a0"}),
    ],
)
def test_a_slip_with_one_reading_is_repaired(written, more):
    check(*written, {"path": "a", **more})


def test_a_value_that_quotes_a_call_gives_none_until_it_is_whole():
    format, text = minimax(("path", minimax(("path", "x"))[1] + "\nSo."))
    for end in range(text.rindex("</invoke>")):
        assert not parse(format, [text[:end]], TOOLS, finish="length")["tool_calls"], text[:end]


@every_format
@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("inner", [{"path": "a", "size": 2}, '{"path": "a", "size": "2"}'], ids=["object", "string"])
def test_arguments_in_one_parameter_are_unwrapped(format, is_live, inner):
    text = write_calls(format, [("save", {"input": inner})])
    events = events_of(format, text, TOOLS, is_live=lambda name: is_live)
    (call,) = parsers.collect(events)["tool_calls"]
    assert json.loads(call["arguments"]) == {"path": "a", "size": 2}
    assert Note("wrapped_arguments") in events
    assert "".join(event.text for event in events if isinstance(event, Arguments)) in ("", call["arguments"])


def test_arguments_that_a_server_parsed_are_unwrapped_too():
    call = recheck_call("save", '{"arguments": {"path": "a"}}', FORMATS[0], TOOLS, cut_off=False)[-1]
    assert call.arguments == '{"path": "a"}'


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("relay", {"arguments": {"path": "a"}}),
        ("save", {"arguments": {"path": "a"}, "size": 2}),
        ("save", {"arguments": {"other": "a"}}),
        ("save", {"extra": {"path": "a"}}),
        ("unheard_of", {"arguments": {}}),
    ],
)
def test_a_parameter_that_may_be_meant_is_not_unwrapped(name, arguments):
    check(*hermes(json.dumps(arguments), name), arguments, name)


@pytest.mark.parametrize(
    ("written", "name"),
    [
        *((written, "save") for written in ("files:save", "save:save", "a.b.save", "functions.save:3")),
        *((written, written) for written in ("save_json", "call_home", "3d_print", "files.open", "tool1")),
        *((written, DAMAGED) for written in ("7", "call00012", "call_9fXa2", "functions.7", "save.undo")),
    ],
)
def test_a_name_is_a_tools_or_could_be_one(written, name):
    check(*hermes('{"path": "a"}', written), name and {"path": "a"}, name)


@pytest.mark.parametrize(
    ("format", "thought", "answer"),
    [
        ("harmony", "<|channel|> analysis<|message|>", "<|end|><|start|> assistant<|channel|> final <|message|>"),
        ("harmony", " <|channel|>\nanalysis <|message|>", "<|start|> assistant <|channel|> final<|message|>"),
        ("onyx", " to= self <|message|>", "<|eom|><|start|> assistant to=user<|message|>"),
    ],
)
def test_a_header_may_be_spaced_out(format, thought, answer):
    message = parse_every_way(format, f"{thought}Hm{answer}Yes", TOOLS, "<|start|>assistant")
    assert message == {"content": "Yes", "reasoning_content": "Hm", "tool_calls": []}


ODDITIES = [
    *"\u00a0\u3000\u2028\x1c\x85\x0b\x0c\x00\x7f\ufeff\ud83d \n,:'\"\\{}[]().-+٣²",
    *("NaN", "Infinity", "1e999", "01", "0x1F", "None", "\\u12", "\\x", "\\N{BULLET}", '"path": 1, ', QUOTE),
]


def refuse(constant):
    raise AssertionError(constant)


def without_loss(pairs):
    assert all(dict(pairs)[key] == value for key, value in pairs), pairs
    return dict(pairs)


@every_format
def test_arguments_are_always_a_json_object_that_loses_nothing(format):
    rng, delivered = random.Random(7), 0
    arguments = {"path": "a", "size": 12, "tags": [1.5, "x", None], "extra": {"path": {"k": [True]}}}
    for _ in range(300):
        text = write_calls(format, [("save", arguments)])
        for _ in range(rng.randrange(1, 3)):
            at = rng.randrange(text.find("path") - 2, len(text))
            text = text[:at] + rng.choice(ODDITIES) + text[at + rng.choice([0, 0, 1]) :]
        for call in parse(format, random_cut(text, rng), rng.choice([TOOLS, TOOLS, None]))["tool_calls"]:
            delivered += 1
            assert isinstance(
                json.loads(call["arguments"], parse_constant=refuse, object_pairs_hook=without_loss), dict
            )
    assert delivered > 50
