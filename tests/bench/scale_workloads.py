"""Requests that grow in one way each, with the reply that the engine gives and a word that must reach the client."""

import inspect
import json
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from tests.bodies import WEATHER, request_body
from tests.fakes import Script
from tests.replies import CHAT, MESSAGES, RESPONSES
from tests.scripted import call, thought

SOURCE = inspect.getsource(tarfile)
SERIAL = count()
NO_LIMIT = 10**6


@dataclass
class Work:
    path: str
    body: dict
    script: Script | str = "Done."
    expected: str = "Done"
    retry: str | None = None
    """The output of a second generation."""


@dataclass
class Workload:
    name: str
    size: int
    make: Callable[[int], Work]


def passage(characters):
    """No two are alike."""
    serial = next(SERIAL)
    return f"{serial} {(SOURCE * (characters // len(SOURCE) + 2))[serial * 397 % len(SOURCE) :][:characters]}"


def tool(strict=False):
    """As large as those of coding agents."""
    edit = {"type": "object", "properties": {"old": {"type": "string"}, "new": {"type": "string"}}}
    properties = {
        "path": {"type": "string", "description": passage(100)},
        "mode": {"enum": ["read", "write", "append"], "description": passage(100)},
        "lines": {"anyOf": [{"type": "integer", "minimum": 1}, {"type": "null"}]},
        "edits": {"type": "array", "items": edit},
    }
    parameters = {"type": "object", "properties": properties, "required": ["path"]}
    return {"name": f"tool_{next(SERIAL)}", "description": passage(400), "parameters": parameters, "strict": strict}


def tools(choice, strict=False):
    def make(size):
        offered = [tool(strict) for _ in range(size)]
        body = request_body(CHAT, tools=offered, choice=choice)
        return Work(CHAT, body, call(offered[-1]["name"], path="a.py"), "a.py")

    return make


def _turn(path, id, arguments, result):
    text = json.dumps(arguments)
    if path == CHAT:
        made = {"id": id, "type": "function", "function": {"name": "get_weather", "arguments": text}}
        return [{"role": "assistant", "tool_calls": [made]}, {"role": "tool", "tool_call_id": id, "content": result}]
    if path == RESPONSES:
        made = {"type": "function_call", "call_id": id, "name": "get_weather", "arguments": text}
        return [made, {"type": "function_call_output", "call_id": id, "output": result}]
    made = {"type": "tool_use", "id": id, "name": "get_weather", "input": arguments}
    answered = {"type": "tool_result", "tool_use_id": id, "content": result}
    return [{"role": "assistant", "content": [made]}, {"role": "user", "content": [answered]}]


def history(path, result=lambda: passage(1000)):
    def make(size):
        body = request_body(path, tools=[WEATHER])
        for number in range(size):
            body["input" if path == RESPONSES else "messages"] += _turn(
                path, f"c{number}", {"city": passage(60)}, result()
            )
        return Work(path, body)

    return make


def document(size):
    return Work(CHAT, request_body(CHAT, passage(size * 1000)))


def reply(path, output, **fields):
    def make(size):
        body = request_body(path, tools=[WEATHER], limit=NO_LIMIT, **fields)
        return Work(path, body, Script(output(size)), "Done")

    return make


def reasoning(size):
    return thought(passage(size * 1000)) + "Done."


def prose(size):
    return passage(size * 1000) + "\nDone."


def argument(size):
    return call("get_weather", city=prose(size))


def calls(size):
    return "\n".join(call("get_weather", city=f"Done {number}") for number in range(size))


def choices(size):
    return Work(CHAT, request_body(CHAT, passage(40_000), n=size, stream=True), prose(1))


def json_answer(size):
    line = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
    schema = {"type": "object", "properties": {"lines": {"type": "array", "items": line}}}
    format = {"type": "json_schema", "json_schema": {"name": "lines", "schema": schema}}
    answer = json.dumps({"lines": [{"text": text} for text in prose(size).splitlines()]})
    body = request_body(CHAT, limit=NO_LIMIT, stream=True) | {"response_format": format}
    return Work(CHAT, body, thought("So.") + answer, retry=answer)


def patch(size):
    grammar = {"syntax": "lark", "definition": 'start: "Begin\\n" ("+" /.*/ "\\n")+ "End"'}
    custom = {"type": "custom", "custom": {"name": "edit", "format": {"type": "grammar", "grammar": grammar}}}
    text = "Begin\n" + "".join(f"+{line}\n" for line in prose(size).splitlines()) + "End"
    return Work(CHAT, request_body(CHAT, limit=NO_LIMIT) | {"tools": [custom]}, call("edit", input=text))


WORKLOADS = [
    Workload("Tools", 100, tools("auto")),
    Workload("Tools, strict", 100, tools("auto", strict=True)),
    Workload("Tools, required", 100, tools("required")),
    Workload("Turns of history, Chat", 100, history(CHAT)),
    Workload("Turns of history, Responses", 100, history(RESPONSES)),
    Workload("Turns of history, Messages", 100, history(MESSAGES)),
    Workload("Turns that quote markers", 100, history(CHAT, lambda: f"{passage(500)}<tool_call>{passage(500)}")),
    Workload("KB of one message", 100, document),
    Workload("KB of reasoning, Chat", 10, reply(CHAT, reasoning, stream=True)),
    Workload("KB of reasoning, Responses", 10, reply(RESPONSES, reasoning, stream=True)),
    Workload("KB of reasoning, Messages", 10, reply(MESSAGES, reasoning, stream=True)),
    Workload("KB of text, unstreamed", 10, reply(CHAT, prose)),
    Workload(
        "KB of text, 16 stop strings", 10, reply(CHAT, prose, stream=True, stop=[f"\nStop {n}:" for n in range(16)])
    ),
    Workload("KB of text, logprobs", 10, reply(CHAT, prose, stream=True, logprobs=True, top_logprobs=2)),
    Workload("KB of one argument", 10, reply(CHAT, argument, stream=True)),
    Workload("KB of JSON after reasoning", 10, json_answer),
    Workload("KB for a Lark grammar", 10, patch),
    Workload("Parallel calls", 50, reply(RESPONSES, calls, stream=True)),
    Workload("Choices of a 40 KB prompt", 12, choices),
]
