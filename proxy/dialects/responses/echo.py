"""The settings of a request, as its response repeats them. The Open Responses specification lets none be absent."""

from engine_adapter import Json
from proxy.dialects.common_fields import OutputFormat
from proxy.dialects.responses.body import ResponsesBody
from proxy.dialects.tool_shapes import RESPONSES_TOOL_TYPES, AllowedTools, FunctionTool, OpenAiToolChoice


def echo_settings(body: ResponsesBody, data: Json) -> Json:
    """A sampling setting may not be null. We do not know the engine's defaults, so OpenAI's defaults are shown."""

    def undeclared(name: str, kind: type) -> object:
        """A field that we ignore, and so have not validated. It is repeated only if it has the right type."""
        return data[name] if type(data.get(name)) is kind else None

    return {
        "background": False,
        "frequency_penalty": body.frequency_penalty or 0.0,
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "max_tool_calls": undeclared("max_tool_calls", int),
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "presence_penalty": body.presence_penalty or 0.0,
        "previous_response_id": body.previous_response_id,
        "prompt_cache_key": undeclared("prompt_cache_key", str),
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "safety_identifier": undeclared("safety_identifier", str),
        "service_tier": "default",
        "temperature": 1.0 if body.temperature is None else body.temperature,
        "text": {"format": _echo_format(body.text.format, data)},
        "tool_choice": _echo_tool_choice(body.tool_choice),
        "tools": _echo_tools(body.tools),
        "top_logprobs": body.top_logprobs,
        "top_p": 1.0 if body.top_p is None else body.top_p,
        "truncation": "auto" if data.get("truncation") == "auto" else "disabled",
    }


def _echo_format(format: OutputFormat, data: Json) -> Json:
    if format.type != "json_schema":
        return {"type": format.type}
    return {
        "type": format.type,
        "name": format.name or "response",
        "description": format.description,
        "schema": format.json_schema,
        "strict": data["text"]["format"].get("strict") is True,
    }


def _echo_tools(tools: list[Json]) -> list[Json]:
    """A function gets every field, sent or not. Hosted tools are left out, since they may hold a client's secrets."""
    return [
        tool | dict(FunctionTool.read(tool)) if tool["type"] == "function" else tool
        for tool in tools
        if tool["type"] in RESPONSES_TOOL_TYPES
    ]


def _echo_tool_choice(choice: OpenAiToolChoice) -> OpenAiToolChoice:
    if isinstance(choice, str) or choice["type"] != "allowed_tools":
        return choice
    return choice | {"mode": AllowedTools.read(choice).mode}
