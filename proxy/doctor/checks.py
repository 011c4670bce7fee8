"""What `doctor` asks when it has none of the operator's requests, and the reply that each question should get."""

from dataclasses import dataclass, field

import jsonschema_rs

from engine_adapter import Json, loads
from proxy.doctor.answer import MOST_CHARACTERS, Answer

_STRING, _INTEGER = {"type": "string"}, {"type": "integer"}
_WELL_TYPED = {"type": "object", "properties": {"city": _STRING, "days": _INTEGER}, "required": ["city"]}


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _tool(name: str, description: str, parameters: Json, *, strict: bool = False) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {**function, "strict": True} if strict else function}


_FORECAST = "Get a city's forecast for a number of days."
_TOOLS = [
    _tool("get_weather", "Get the weather in a city now.", _object(city=_STRING)),
    _tool("get_forecast", _FORECAST, _object(city=_STRING, days=_INTEGER)),
]
_WEATHER = {"role": "user", "content": "What is the weather in Paris now?"}
_PAST_CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "get_weather", "arguments": '{"city": "Paris"}'},
}
_AFTER_RESULT = [
    _WEATHER,
    {"role": "assistant", "content": "", "tool_calls": [_PAST_CALL]},
    {"role": "tool", "tool_call_id": "call00001", "content": "It is sunny and 23 degrees."},
]


@dataclass(frozen=True)
class Probe:
    name: str
    request: Json
    remedy: str
    """What to do when it fails through the proxy too."""
    calls: tuple[str, ...] = ()
    """The tools of which one must be called. With none, there must be no call."""
    mentions: str = ""
    finish: str = "stop"
    arguments: Json = field(default_factory=_WELL_TYPED.copy)
    """The schema that each call must meet."""
    output: Json | None = None
    """The schema that the text must meet."""
    optional: bool = False
    """Sound servers may fail it, so it counts against the proxy only if it passes directly."""

    def body(self, model: str) -> Json:
        body = {"model": model, "tools": _TOOLS, "temperature": 0, "max_tokens": 1024, "stream": True, **self.request}
        return {key: value for key, value in body.items() if value is not None}

    def fault(self, answer: Answer) -> str | None:
        if self.calls and not answer.calls:
            return f"no call: none in the first {MOST_CHARACTERS} characters" if answer.rambled else "no call"
        for call in answer.calls:
            if call.name not in self.calls:
                return f"a call to {call.name}"
            if breach := _breach(call.arguments, self.arguments):
                return f"broken arguments: {breach}"
        if self.output and (breach := _breach(answer.text, self.output)):
            return f"{'cut off' if answer.finish == 'length' else 'invalid JSON'}: {breach}"
        if self.mentions not in answer.text:
            return "the result is not used"
        # A small model may ramble up to the limit. That is no fault of the plumbing, if it is reported.
        if not answer.rambled and answer.finish not in ("length", "tool_calls" if self.calls else self.finish):
            return f"finish reason {answer.finish}"
        return None


def _breach(text: str, schema: Json) -> str | None:
    try:
        jsonschema_rs.validate(schema, loads(text.encode(errors="replace")))
    except jsonschema_rs.ValidationError as error:
        return error.message
    except ValueError:
        return text or "nothing"
    return None


def _json_probe(name: str, request: Json, schema: Json, *, optional: bool = False) -> Probe:
    output_format = {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}
    request = {**request, "response_format": output_format, "stream_options": {"include_usage": True}}
    return Probe(name, request, _OTHER_MODE, output=schema, optional=optional)


def _bounds_probe(name: str, remedy: str, *, strict: bool) -> Probe:
    """The question asks for a number and a unit that the schema forbids."""
    schema = _object(city=_STRING, days={**_INTEGER, "minimum": 1, "maximum": 7}, unit={**_STRING, "enum": ["C", "F"]})
    request = {
        "messages": [{"role": "user", "content": "Get the forecast for Paris for 30 days, in kelvin."}],
        "tools": [_tool("get_forecast", _FORECAST, schema, strict=strict)],
    }
    return Probe(name, request, remedy, ("get_forecast",), arguments=schema, optional=not strict)


_CHECK_FORMAT = "Check the format above against `tokensieve formats`, and set --format if it is wrong."
_FORCE = "Raw mode forces calls best: see the line above for what stands in its way. A small model may still fail."
_OTHER_MODE = "Try the other --mode. In chat mode, the server's own route applies the schema."
_CAPITAL = {"messages": [{"role": "user", "content": "Tell me about the capital of France."}], "tools": None}
_CITY = _object(city=_STRING, population=_INTEGER)
_ANY = ("get_weather", "get_forecast")

PROBES = [
    Probe("a call", {"messages": [_WEATHER]}, f"The model may be too weak to choose a tool. {_CHECK_FORMAT}", _ANY),
    Probe(
        "a required call",
        {"messages": [{"role": "user", "content": "I live in Paris. Say hello."}], "tool_choice": "required"},
        _FORCE,
        _ANY,
    ),
    Probe(
        "a named call, typed",
        {
            "messages": [{"role": "user", "content": "What is the weather in Paris, now and for 3 days?"}],
            "tool_choice": {"type": "function", "function": {"name": "get_forecast"}},
        },
        _FORCE,
        ("get_forecast",),
    ),
    Probe("no call allowed", {"messages": [_WEATHER], "tool_choice": "none"}, _CHECK_FORMAT),
    Probe(
        "a tool's result",
        {"messages": _AFTER_RESULT},
        "The model may be too weak, or its template may drop tool results: try another with --chat-template.",
        mentions="23",
    ),
    Probe(
        "a cut-off call",
        {"messages": [_WEATHER], "tool_choice": "required", "max_tokens": 4},
        "The server hides that the limit ended the turn. Use raw mode if it has one.",
        finish="length",
    ),
    _bounds_probe(
        "a strict tool",
        "The model may decline the call, or the server may take no grammar that could hold it to the schema.",
        strict=True,
    ),
    _bounds_probe("a tool's bounds", "--strict-tools holds every tool to its schema.", strict=False),
    _json_probe("JSON output", _CAPITAL, _CITY),
    # A model that reasons first needs more than this, with or without us.
    _json_probe("JSON in 40 tokens", {**_CAPITAL, "max_tokens": 40}, _CITY, optional=True),
    _json_probe("JSON, with tools", {"messages": _AFTER_RESULT}, _object(sky=_STRING, degrees=_INTEGER)),
]
