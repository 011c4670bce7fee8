"""A server's own Hermes parser. Like real ones, it streams a call before it knows that the call will close."""

import re

_PARTS = re.compile(
    r"<think>\n?(?P<thought>.*?)(?:\n?</think>|\Z)"
    r'|<tool_call>\s*\{"name": "(?P<name>[^"]*)", "arguments": (?P<arguments>.*?)(?:\}\s*</tool_call>\s*|\Z)'
    r"|(?P<unfinished><tool_call>.*)"
    r"|(?P<text>.[^<]*)",
    re.DOTALL,
)


def parse(output, reasoning_key):
    """OpenAI's deltas for a whole output."""
    calls = 0
    for part in _PARTS.finditer(output):
        if part["name"] is not None:
            function = {"name": part["name"]}
            yield {"tool_calls": [{"index": calls, "id": f"theirs_{calls}", "type": "function", "function": function}]}
            yield {"tool_calls": [{"index": calls, "function": {"arguments": part["arguments"]}}]}
            calls += 1
        elif not part["unfinished"]:
            yield {"content": part["text"]} if part["text"] else {reasoning_key: part["thought"]}
