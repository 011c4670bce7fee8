"""Tools, as people have them in a file. They mean what they would in a request, and no schema is dropped in silence."""

from typing import Any

from engine_adapter import Json
from proxy.dialects.flat_tools import FlatTools, FunctionTool

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
"""OpenAI's, Anthropic's and MCP's."""


def chat_tools(document: Any) -> list[Json]:
    """As a session takes them. Raises `ValueError`."""
    toolbox = FlatTools()
    for number, entry in enumerate(_entries(document), 1):
        _add(toolbox, entry, f"tool {number}")
    functions = ({"name": tool.name, "parameters": tool.parameters} for tool in toolbox.tools)
    return [{"type": "function", "function": function} for function in functions]


def _entries(document: Any) -> list[Any]:
    match document:
        case {"input": list(items)}:  # a Responses request, whose items may offer more
            offers = [offer.get("tools") for offer in (document, *items) if isinstance(offer, dict)]
            return [tool for tools in offers if tools for tool in _entries(tools)]
        case {"type": "namespace"}:
            return [document]
        case list(tools) | {"tools": list(tools)} | {"functions": list(tools)} | {"result": {"tools": list(tools)}}:
            return tools
        case {"messages": _} | {"input": _} if document.get("tools") is None:
            return []
        case {"function": _} | {"name": _}:
            return [document]
    raise ValueError("expected a list of tools, or a request body")


def _add(toolbox: FlatTools, entry: Any, where: str, namespace: str | None = None) -> None:
    match entry:
        case {"type": "namespace", "name": str(name), "tools": list(members)}:
            for number, member in enumerate(members, 1):
                _add(toolbox, member, f"member {number} of {where}", name)
        case {"custom": {"name": str(name)}} | {"type": "custom", "name": str(name)} if "input_schema" not in entry:
            toolbox.add_custom(name, None, None, namespace)
        case {"function": {"name": str(name)} as function} | ({"name": str(name)} as function) if name:
            tool = FunctionTool.model_construct(name=name, parameters=_schema(function, where))
            toolbox.add_function(tool, namespace)
        case {"type": str(kind)} if kind != "function":
            pass  # a hosted tool, which the model is not offered
        case _:
            raise ValueError(f"{where} has no name")


def _schema(function: Json, where: str) -> Json:
    schema = next((function[key] for key in _SCHEMA_KEYS if function.get(key) is not None), None)
    if isinstance(schema, dict):
        return schema
    if schema is not None:
        raise ValueError(f"the parameters of {where} are not a JSON schema")
    for key, value in function.items():
        if isinstance(value, dict) and "properties" in value and not key.startswith("output"):
            raise ValueError(f"{where} has its schema under {key!r}; expected 'parameters'")
    return {}
