"""One request, written in each dialect."""

from tests.replies import CHAT, MESSAGES, RESPONSES

WEATHER = {
    "name": "get_weather",
    "description": "The weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
CLOCK = {"name": "get_time"}


def request_body(path, text="What is the weather in Paris?", *, tools=(), choice="auto", limit=500, **fields):
    """`choice` is a mode, or the name of a tool. Other fields are sent as they are."""
    named = choice not in ("none", "auto", "required")
    messages = [{"role": "user", "content": text}]
    if path == CHAT:
        body = {"messages": messages, "max_completion_tokens": limit}
        body |= {"stream_options": {"include_usage": True}} if fields.get("stream") else {}
        offered = [{"type": "function", "function": tool} for tool in tools]
        chosen = {"type": "function", "function": {"name": choice}} if named else choice
    elif path == RESPONSES:
        body = {"input": messages, "max_output_tokens": limit}
        offered = [{"type": "function", **tool} for tool in tools]
        chosen = {"type": "function", "name": choice} if named else choice
    else:
        assert path == MESSAGES
        body = {"messages": messages, "max_tokens": limit}
        offered = [{key.replace("parameters", "input_schema"): v for key, v in tool.items()} for tool in tools]
        chosen = {"type": "tool", "name": choice} if named else {"type": choice.replace("required", "any")}
    return {"model": "fake-model", **body, **({"tools": offered, "tool_choice": chosen} if tools else {}), **fields}
