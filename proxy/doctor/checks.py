"""The built-in checks: what `doctor` asks when it has none of the operator's requests, and what each reply must be."""

from dataclasses import dataclass, field
from typing import Self

import jsonschema_rs

from engine_adapter import Json, loads
from proxy.audit.received import ReceivedCall, Reply
from proxy.doctor.sending import SendResult

# A reply is read only until it is past one of these limits. Reasoning is not limited: a model may need all its tokens.
_MAX_TEXT_CHARS = 500
_MAX_CALLS = 3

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


def is_rambling(reply: Reply) -> bool:
    """Whether the reply has gone on for so long that the rest of it can tell a check nothing."""
    choice = reply.choice()
    return len(choice.calls) > _MAX_CALLS or (not choice.calls and len(choice.text) > _MAX_TEXT_CHARS)


@dataclass
class CheckReply:
    """The parts of a reply that a check looks at."""

    text: str = ""
    calls: list[ReceivedCall] = field(default_factory=list)
    finish: str | None = None
    was_abandoned: bool = False
    """The model was rambling, so we stopped reading before the end."""
    has_reasoning: bool = False
    text_events: int = 0
    tokens: int | None = None
    """The output tokens as the server counts them, if it was asked to."""

    @classmethod
    def of(cls, result: SendResult) -> Self:
        choice = result.reply.choice()
        return cls(
            text=choice.text,
            calls=list(choice.calls.values())[:_MAX_CALLS],  # A call past the limit had only begun when we left.
            finish=choice.finish,
            was_abandoned=result.was_abandoned,
            has_reasoning=bool(choice.reasoning),
            text_events=len(choice.text_pieces),
            tokens=result.reply.completion_tokens,
        )


@dataclass(frozen=True)
class BuiltinCheck:
    """One Chat request, and what its reply must be."""

    name: str
    request: Json
    remedy: str
    """What the operator should do if the check fails through the proxy."""
    calls: tuple[str, ...] = ()
    """The model must call one of these tools. If there are none, it must make no call."""
    mentions: str = ""
    """The text must contain this."""
    finish: str = "stop"
    arguments: Json = field(default_factory=_WELL_TYPED.copy)
    """The schema that each call must meet."""
    output: Json | None = None
    """The schema that the text must meet."""
    optional: bool = False
    """A good server may fail this check, so it counts against the proxy only if it passes directly."""

    def body(self, model: str) -> Json:
        body = {"model": model, "tools": _TOOLS, "temperature": 0, "max_tokens": 1024, "stream": True, **self.request}
        return {key: value for key, value in body.items() if value is not None}

    def find_fault(self, reply: CheckReply) -> str | None:
        if self.calls and not reply.calls:
            return f"no call: stopped after {_MAX_TEXT_CHARS} characters" if reply.was_abandoned else "no call"
        for call in reply.calls:
            if call.name not in self.calls:
                return f"a call to {call.name}"
            if violation := _schema_violation(call.arguments, self.arguments):
                return f"broken arguments: {violation}"
        if self.output and (violation := _schema_violation(reply.text, self.output)):
            return f"{'cut off' if reply.finish == 'length' else 'invalid JSON'}: {violation}"
        if self.mentions not in reply.text:
            return "the result is not used"
        # A small model may ramble up to the limit. That is no fault of the server or the proxy, if it is reported.
        if not reply.was_abandoned and reply.finish not in ("length", "tool_calls" if self.calls else self.finish):
            return f"finish reason {reply.finish}"
        return None


def _schema_violation(text: str, schema: Json) -> str | None:
    try:
        jsonschema_rs.validate(schema, loads(text.encode(errors="replace")))
    except jsonschema_rs.ValidationError as error:
        return error.message
    except ValueError:
        return text or "nothing"
    return None


def _json_check(name: str, request: Json, schema: Json, *, optional: bool = False) -> BuiltinCheck:
    output_format = {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}
    request = {**request, "response_format": output_format, "stream_options": {"include_usage": True}}
    return BuiltinCheck(name, request, _TRY_OTHER_MODE, output=schema, optional=optional)


def _bounds_check(name: str, remedy: str, *, strict: bool) -> BuiltinCheck:
    """The question asks for a number and a unit that the schema forbids."""
    schema = _object(city=_STRING, days={**_INTEGER, "minimum": 1, "maximum": 7}, unit={**_STRING, "enum": ["C", "F"]})
    request = {
        "messages": [{"role": "user", "content": "Get the forecast for Paris for 30 days, in kelvin."}],
        "tools": [_tool("get_forecast", _FORECAST, schema, strict=strict)],
    }
    return BuiltinCheck(name, request, remedy, ("get_forecast",), arguments=schema, optional=not strict)


_CHECK_FORMAT = "Check the format above against `tokensieve formats`, and set --format if it is wrong."
_USE_RAW_MODE = (
    "Raw mode forces calls best: see the line above for what stands in its way. A small model may still fail."
)
_TRY_OTHER_MODE = "Try the other --mode. In chat mode, the server's own route applies the schema."
_CAPITAL = {"messages": [{"role": "user", "content": "Tell me about the capital of France."}], "tools": None}
_CITY = _object(city=_STRING, population=_INTEGER)
_ANY_TOOL = ("get_weather", "get_forecast")

CHECKS = [
    BuiltinCheck(
        "a call", {"messages": [_WEATHER]}, f"The model may be too weak to choose a tool. {_CHECK_FORMAT}", _ANY_TOOL
    ),
    BuiltinCheck(
        "a required call",
        {"messages": [{"role": "user", "content": "I live in Paris. Say hello."}], "tool_choice": "required"},
        _USE_RAW_MODE,
        _ANY_TOOL,
    ),
    BuiltinCheck(
        "a named call, typed",
        {
            "messages": [{"role": "user", "content": "What is the weather in Paris, now and for 3 days?"}],
            "tool_choice": {"type": "function", "function": {"name": "get_forecast"}},
        },
        _USE_RAW_MODE,
        ("get_forecast",),
    ),
    BuiltinCheck("no call allowed", {"messages": [_WEATHER], "tool_choice": "none"}, _CHECK_FORMAT),
    BuiltinCheck(
        "a tool's result",
        {"messages": _AFTER_RESULT},
        "The model may be too weak, or its template may drop tool results: try another with --chat-template.",
        mentions="23",
    ),
    BuiltinCheck(
        "a cut-off call",
        {"messages": [_WEATHER], "tool_choice": "required", "max_tokens": 4},
        "The server hides that the limit ended the turn. Use raw mode if it has one.",
        finish="length",
    ),
    _bounds_check(
        "a strict tool",
        "The model may decline the call, or the server may take no grammar that could hold it to the schema.",
        strict=True,
    ),
    _bounds_check("a tool's bounds", "--strict-tools holds every tool to its schema.", strict=False),
    _json_check("JSON output", _CAPITAL, _CITY),
    # A model that reasons first needs more than this, with or without us.
    _json_check("JSON in 40 tokens", {**_CAPITAL, "max_tokens": 40}, _CITY, optional=True),
    _json_check("JSON, with tools", {"messages": _AFTER_RESULT}, _object(sky=_STRING, degrees=_INTEGER)),
]
