import json

import parsers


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
