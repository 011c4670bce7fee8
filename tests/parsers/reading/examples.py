"""What examples of the reading rules are made from. `case` makes one, which is read whole and at every cut."""

import json
from typing import NamedTuple

import pytest

from parsers.events import Damaged
from tests.parsers.support import decoded, events_of, parse_every_way, tool

TOOLS = [
    tool("save", ["path"], path="string", body="string"),
    tool("water", ["zone"], zone="string", minutes="integer", pulse="boolean", beds="array", note=["string", "null"]),
    tool("ping"),
]
PING, SAVE = ("ping", {}), ("save", {"path": "a"})
HERMES = '<tool_call>\n{"name": "save", "arguments": {"path": "a"}}\n</tool_call>'
BARE_SAVE = '{"name": "save", "arguments": {"path": "a"}}'
SPACED, QUOTES_A_TURN = '{"zone": "a" }', '{"zone": "</think><tool_call>"}'
QWEN = "<tool_call>\n<function=save>\n<parameter=path>\na\n</parameter>\n</function>\n</tool_call>"
ATEM = '<atem:function_calls>\n<atem:invoke name="ping">\n</atem:invoke>\n</atem:function_calls>'
K3 = '<|open|>tools<|sep|><|open|>call tool="ping" index="1"<|sep|><|close|>call<|sep|><|close|>tools<|sep|>'
KIMI = "<|tool_call_begin|>functions.ping:0<|tool_call_argument_begin|>{}<|tool_call_end|>"
FENCED = "Like:\n```\n<think>a</think>\n```\nSo."
TILDES = FENCED.replace("`", "~")
THINKING, START = "<think>\n", "<|start|>assistant"
BEGIN, END, OPEN, SEP, CLOSE = (
    f"<｜tool▁{word}｜>" for word in ("calls▁begin", "calls▁end", "call▁begin", "sep", "call▁end")
)
SAME = object()
"""As an example's content or reasoning: the whole text, unchanged."""


class Example(NamedTuple):
    """A model's output, and the message that it must be read as."""

    format: str
    text: str
    tools: list | None
    prompt: str
    finish: str
    expected: dict

    def check(self):
        result = decoded(parse_every_way(self.format, self.text, self.tools, self.prompt, self.finish))
        # As text, so that 1 is not True.
        assert json.dumps(result, sort_keys=True) == json.dumps(self.expected, sort_keys=True)

    def is_damaged(self):
        events = events_of(self.format, [self.text], self.tools, self.prompt, self.finish)
        return any(isinstance(event, Damaged) for event in events)


def case(format, text, *calls, content=None, reasoning=None, prompt="", finish="stop", tools=TOOLS):
    expected = {
        "content": text if content is SAME else content,
        "reasoning_content": text if reasoning is SAME else reasoning,
        "tool_calls": [{"name": name, "arguments": arguments} for name, arguments in calls],
    }
    return pytest.param(Example(format, text, tools, prompt, finish, expected), id=f"{format}:{text[:70]!a}")


def qwen(body, name="save"):
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def hermes(arguments, name="water"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
