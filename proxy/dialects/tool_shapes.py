"""Every shape in which a client writes a tool.

    Chat        {"type": "function", "function": {"name": ..., "parameters": ...}}
                {"type": "custom", "custom": {"name": ..., "format": {"grammar": {"syntax": ...}}}}
    Responses   {"type": "function", "name": ..., "parameters": ...}
                {"type": "custom", "name": ..., "format": {"type": "grammar", "syntax": ...}}
                {"type": "namespace", "name": ..., "tools": [...]}
    Messages    {"name": ..., "input_schema": ...}, whose type is "custom" or absent

A tool of any other type is hosted: OpenAI or Anthropic runs or defines it. The model is not told of hosted tools.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator
from pydantic_core import PydanticCustomError

from engine_adapter import Json
from proxy.dialects.flat_tools import FlatTools, ToolGrammar
from proxy.dialects.request_objects import Name, RequestObject, invalid, type_of, with_paths
from proxy.request import Tool

RESPONSES_TOOL_TYPES = ("function", "custom", "namespace")
"""The types that are not hosted."""

SCHEMA_KEYS = ("parameters", "input_schema")
"""Where OpenAI's and Anthropic's tools have their schema."""


class NamedTool(RequestObject):
    """An object that names a tool: its definition, or a reference to it as in `tool_choice`."""

    name: Name


class FunctionTool(NamedTool):
    """A function of Chat or Responses."""

    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    def as_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class _CustomTool(NamedTool):
    """A tool of Chat or Responses that takes text, not JSON."""

    description: str | None = None
    format: Json = Field(default_factory=dict)


class ToolHolder(RequestObject):
    """An object of Responses that holds a list of tools: a namespace, or an input item."""

    tools: list[Json]


class _NamespaceTool(ToolHolder):
    """A named group of tools."""

    name: Name
    description: str = ""


class _MessagesTool(NamedTool):
    """A function of Messages."""

    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] = Field(default_factory=list)
    strict: bool = False


class AllowedTools(RequestObject):
    """A `tool_choice` of Chat or Responses that permits only some of the tools."""

    mode: Literal["auto", "required"] = "auto"
    tools: list[Json]


def _mode_or_object(choice: object) -> object:
    if choice in ("none", "auto", "required") or isinstance(choice, dict):
        return choice
    raise PydanticCustomError("tool_choice", "Input should be 'none', 'auto', 'required' or an object")


OpenAiToolChoice = Annotated[Literal["none", "auto", "required"] | Json, PlainValidator(_mode_or_object)]
"""The `tool_choice` of Chat and Responses, which differ only in the shape of the object."""


def add_chat_tool(tools: FlatTools, data: Json, where: str) -> None:
    kind = type_of(data, where, default="function")
    if kind == "function":
        tools.add_function(FunctionTool.read(data.get(kind), f"{where}.function").as_tool())
    elif kind == "custom":
        tool = _CustomTool.read(data.get(kind), f"{where}.custom")
        given = tool.format.get("grammar")
        grammar = None if given is None else ToolGrammar.read(given, f"{where}.custom.format.grammar")
        tools.add_custom(tool.name, tool.description, grammar)
    else:
        _refuse_misspelt_function(data, where)


def add_responses_tool(tools: FlatTools, data: Json, where: str) -> None:
    if type_of(data, where) != "namespace":
        _add_single_responses_tool(tools, data, where)
        return
    namespace = _NamespaceTool.read(data, where)
    first = len(tools.tools)
    for member in with_paths(namespace.tools, f"{where}.tools"):
        _add_single_responses_tool(tools, *member, namespace.name)
    if first < len(tools.tools):
        # A namespace's description can be pages long, so only its first tool carries it.
        description = "\n\n".join(filter(None, [namespace.description, tools.tools[first].description]))
        tools.tools[first] = replace(tools.tools[first], description=description or None)


def read_messages_tool(data: Json, where: str) -> Tool:
    tool = _MessagesTool.read(data, where)
    schema = tool.input_schema
    if schema is not None and tool.input_examples:
        # Templates know nothing of examples, but most show the whole schema, which has a keyword for them.
        schema = schema | {"examples": tool.input_examples}
    return Tool(tool.name, tool.description, schema, tool.strict)


def is_hosted_by_anthropic(data: Json, where: str) -> bool:
    """Such a tool comes with no schema: only Anthropic's models know how to call it."""
    return type_of(data, where, default="custom") != "custom" and "input_schema" not in data


def add_tool_of_any_dialect(
    tools: FlatTools, data: Any, where: str, schema_keys: Sequence[str], namespace: str | None = None
) -> None:
    """Add a tool that came from a file, where no route tells its dialect. Raises `ValueError`.

    Only what a parser needs is read: the name and the schema. So a file may leave out a type, mix the shapes, or have
    a flaw in some other key, where a request may not.
    """
    match data:
        case {"type": "namespace", "name": str(name), "tools": list(members)}:
            for number, member in enumerate(members, 1):
                add_tool_of_any_dialect(tools, member, f"member {number} of {where}", schema_keys, name)
        case {"custom": {"name": str(name)}} | {"type": "custom", "name": str(name)} if "input_schema" not in data:
            tools.add_custom(name, None, None, namespace)
        case {"function": {"name": str(name)} as function} | ({"name": str(name)} as function) if name:
            tools.add_function(Tool(name, parameters=_find_schema(function, where, schema_keys)), namespace)
        case {"type": str(kind)} if kind != "function":
            pass  # A hosted tool with no name is left out. One with a name was taken for a function.
        case _:
            raise ValueError(f"{where} has no name")


def _add_single_responses_tool(tools: FlatTools, data: Json, where: str, namespace: str | None = None) -> None:
    kind = type_of(data, where)
    if kind == "function":
        tools.add_function(FunctionTool.read(data, where).as_tool(), namespace)
    elif kind == "custom":
        tool = _CustomTool.read(data, where)
        grammar = ToolGrammar.read(tool.format, f"{where}.format") if tool.format.get("type") == "grammar" else None
        tools.add_custom(tool.name, tool.description, grammar, namespace)
    else:
        _refuse_misspelt_function(data, where)


def _refuse_misspelt_function(data: Json, where: str) -> None:
    """Hosted tools are left out in silence, so a function with a misspelt type must not pass for one."""
    if "function" in data or ("name" in data and "parameters" in data):
        raise invalid(f"{where}.type", "Input should be 'function'")


def _find_schema(function: Json, where: str, keys: Sequence[str]) -> Json:
    """A schema under some other key is an error. Without it, the values of a call would lose their types in silence."""
    schema = next((function[key] for key in keys if function.get(key) is not None), None)
    if isinstance(schema, dict):
        return schema
    if schema is not None:
        raise ValueError(f"the parameters of {where} are not a JSON schema")
    for key, value in function.items():
        if isinstance(value, dict) and "properties" in value and not key.startswith("output"):
            raise ValueError(f"{where} has its schema under {key!r}; expected 'parameters'")
    return {}
