"""Small requests in each dialect, and what a model might answer."""

import json

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
COUNT = "/v1/messages/count_tokens"
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": {"type": "object"}}}]
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'


def body(path=CHAT, text="Hi", **fields):
    messages = [{"role": "user", "content": text}]
    own = {RESPONSES: {"input": messages}, MESSAGES: {"messages": messages, "max_tokens": 4000}}
    return {"model": "fake-model", **own.get(path, {"messages": messages}), **fields}


def events(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def content(text):
    """The text of a Chat stream."""
    return "".join(
        choice["delta"].get("content") or "" for event in events(text) for choice in event.get("choices", ())
    )


def after_a_call(arguments):
    """A history in which the model has made one call with these arguments."""
    call = {"id": "a", "type": "function", "function": {"name": "save", "arguments": arguments}}
    return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a", "content": "Saved."}]
