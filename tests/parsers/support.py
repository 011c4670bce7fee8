"""What the parser's tests share: tools, ways to cut and feed a text, and the cases in the shared folder."""

import json

import pytest

import parsers
from tests.outside import shared_text

FORMATS = [format for format in parsers.FORMATS.values() if format.calls]
every_format = pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)


def tool(name, required=(), **properties):
    properties = {key: {"type": value} if isinstance(value, str | list) else value for key, value in properties.items()}
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}


def events_of(format, pieces, tools, prompt="", finish="stop", **options):
    session = parsers.open_session(format, tools=tools, prompt=prompt, **options)
    return [event for piece in pieces for event in session.feed(piece)] + session.finalize(finish)


def parse(format, pieces, tools, prompt="", finish="stop"):
    return parsers.collect(events_of(format, pieces, tools, prompt, finish))


def decoded(message):
    calls = [{"name": call["name"], "arguments": json.loads(call["arguments"])} for call in message["tool_calls"]]
    return {**message, "tool_calls": calls}


def cuts(text, most=400):
    """Character by character, and in two at every point (at evenly spread points, for a very long text)."""
    yield list(text)
    for point in range(1, len(text), max(1, len(text) // most)):
        yield [text[:point], text[point:]]


def parse_every_way(format, text, tools, prompt="", finish="stop"):
    whole = parse(format, [text], tools, prompt, finish)
    for pieces in cuts(text):
        assert parse(format, pieces, tools, prompt, finish) == whole, pieces
    return whole


def random_cut(text, rng):
    points = sorted(rng.sample(range(len(text) + 1), min(len(text), rng.randrange(12))))
    return [text[start:end] for start, end in zip([0, *points], [*points, len(text)], strict=True)]


def format_of(case):
    return case.get("format") or parsers.detect_format(shared_text(f"templates/more/{case['template']}"))


def setting_of(case):
    return case["tools"], case["generation_prompt"], case["finish"]


def is_damaged(case):
    events = events_of(format_of(case), [case["raw_output"]], *setting_of(case))
    return any(isinstance(event, parsers.Damaged) for event in events)
