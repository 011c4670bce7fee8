"""What `doctor` asks, and how it judges a reply: as a client would, with no help from our own parsers."""

import re
from dataclasses import dataclass

from engine_adapter.contract import Json
from engine_adapter.wire.json_bytes import loads
from proxy.doctor.answer import MOST_CHARACTERS, Answer

_MARKUP = re.compile(
    r"</?[|｜][^<>\s]+>|</?(?:think|tool_call|function|invoke|parameter)[^<>]*>|\[/?(?:TOOL_CALLS|THINK)]"
)
_TYPES = {"city": str, "days": int}


def _tool(name: str, description: str, **properties: str) -> Json:
    parameters = {
        "type": "object",
        "properties": {key: {"type": kind} for key, kind in properties.items()},
        "required": list(properties),
    }
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


_TOOLS = [
    _tool("get_weather", "Get the weather in a city now.", city="string"),
    _tool("get_forecast", "Get a city's forecast for a number of days.", city="string", days="integer"),
]
_WEATHER = {"role": "user", "content": "What is the weather in Paris now?"}
_PAST_CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "get_weather", "arguments": '{"city": "Paris"}'},
}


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

    def body(self, model: str) -> Json:
        return {"model": model, "tools": _TOOLS, "temperature": 0, "max_tokens": 1024, "stream": True, **self.request}

    def fault(self, answer: Answer) -> str | None:
        if leaked := _MARKUP.search(answer.text):
            return f"{leaked[0]} leaked"
        if self.calls and not answer.calls:
            return f"no call: none in the first {MOST_CHARACTERS} characters" if answer.rambled else "no call"
        for call in answer.calls.values():
            if call.name not in self.calls:
                return f"a call to {call.name}"
            if not _well_typed(call.arguments):
                return "broken arguments"
        if self.mentions not in answer.text:
            return "the result is not used"
        # A small model may ramble up to the limit. That is no fault of the plumbing, if it is reported.
        if not answer.rambled and answer.finish not in ("length", "tool_calls" if self.calls else self.finish):
            return f"finish reason {answer.finish}"
        return None


def _well_typed(arguments: str) -> bool:
    try:
        values = loads(arguments.encode(errors="replace"))
    except ValueError:
        return False
    if not isinstance(values, dict) or "city" not in values:
        return False
    return all(type(values[key]) is kind for key, kind in _TYPES.items() if key in values)


_CHECK_FORMAT = "Check the format above against `tokensieve formats`, and set --format if it is wrong."
_FORCE = "Raw mode forces calls best: see the line above for what stands in its way. A small model may still fail."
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
        {
            "messages": [
                _WEATHER,
                {"role": "assistant", "content": "", "tool_calls": [_PAST_CALL]},
                {"role": "tool", "tool_call_id": "call00001", "content": "It is sunny and 23 degrees."},
            ]
        },
        "The model may be too weak, or its template may drop tool results: try another with --chat-template.",
        mentions="23",
    ),
    Probe(
        "a cut-off call",
        {"messages": [_WEATHER], "tool_choice": "required", "max_tokens": 4},
        "The server hides that the limit ended the turn. Use raw mode if it has one.",
        finish="length",
    ),
]
