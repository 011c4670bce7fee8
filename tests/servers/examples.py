"""The tools, schemas and model outputs that the tests share."""

import json

THOUGHT = "Let me see what is asked."
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def tool(name, schema, **fields):
    return {
        "type": "function",
        "function": {"name": name, "description": "Looks it up.", "parameters": schema, **fields},
    }


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}


TOOLS = [tool(name, object_of(city={"type": "string"})) for name in ("get_weather", "get_time")]
PARIS = ("get_weather", {"city": "Paris"})
HISTORY = [
    {"role": "user", "content": "What is the weather in Paris?"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [
            {"id": "call_1", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Paris"}'}}
        ],
    },
    {"role": "tool", "tool_call_id": "call_1", "content": "Sunny, 21 degrees"},
]
CITY = object_of(city={"type": "string"}, population={"type": "integer"})


def after_thought(text):
    return f"<think>\n{THOUGHT}\n</think>\n\n{text}"


def written(model, *calls):
    """Pairs of name and arguments, in the model's syntax."""
    body_of = {"hermes": _json_body, "qwen-xml": _tags_body}[model.format]
    return "\n".join(f"<tool_call>\n{body_of(*call)}\n</tool_call>" for call in calls)


def _json_body(name, arguments):
    return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)


def _tags_body(name, arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<function={name}>\n{parameters}</function>"
