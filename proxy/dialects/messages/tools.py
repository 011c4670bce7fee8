"""Messages tools and `tool_choice`. A template shows one list of tools: those on offer when the conversation ends."""

from typing import Literal

from pydantic import Field

from engine_adapter import Json
from proxy.dialects.wire import Name, Wire, each, invalid, kind_of, missing, quoted, read_kind, unsupported
from proxy.request import Tool, ToolChoice

TOOL_CHANGES = ("tool_addition", "tool_removal")
"""Blocks of a system message that offer or withdraw a tool."""

Located = list[tuple[Json, str]]
"""Objects of the request, each with its path."""


class _Tool(Wire):
    name: Name
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] = Field(default_factory=list)
    strict: bool = False

    @property
    def parameters(self) -> Json | None:
        """Templates know nothing of examples, but most show the whole schema, which has a keyword for them."""
        if self.input_schema is None or not self.input_examples:
            return self.input_schema
        return self.input_schema | {"examples": self.input_examples}


class _Change(Wire):
    tool: Json


class _Reference(Wire):
    name: Name


class _Definition(Wire):
    definition: Json


class Choice(Wire):
    type: Literal["none", "auto", "any", "tool"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool = False


_TARGETS: dict[str, type[_Reference | _Definition]] = {"tool_reference": _Reference, "tool_definition": _Definition}


def tools_on_offer(tools: list[Json], changes: Located) -> Located:
    """A tool that is defined again keeps its place, so that less of the prompt changes."""
    offered = list(each(tools, "tools"))
    places = {_name(tool): at for at, tool in enumerate(tools)}
    withdrawn: set[str | None] = set()
    for block, where in changes:
        target = read_kind(_TARGETS, _Change.read(block, where).tool, f"{where}.tool")
        name = target.name if isinstance(target, _Reference) else _name(target.definition)
        if block["type"] == "tool_removal":
            withdrawn.add(name)
            continue
        withdrawn.discard(name)
        if isinstance(target, _Definition):
            at = places.setdefault(name, len(offered))
            offered[at : at + 1] = [(target.definition, f"{where}.tool.definition")]
        elif name not in places:
            raise invalid(f"{where}.tool.name", f"no tool named {quoted(target.name)} is defined before it")
    return [(tool, where) for tool, where in offered if _name(tool) not in withdrawn]


def read_tools(offered: Located) -> list[Tool]:
    tools = (_Tool.read(*tool) for tool in offered if not _is_anthropics(*tool))
    return [Tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in tools]


def read_tool_choice(choice: Choice, offered: Located) -> ToolChoice:
    parallel = not choice.disable_parallel_tool_use
    if choice.type != "tool":
        return ToolChoice("required" if choice.type == "any" else choice.type, parallel=parallel)
    if choice.name is None:
        raise missing("tool_choice.name")
    if any(_name(tool) == choice.name and _is_anthropics(tool, where) for tool, where in offered):
        raise unsupported("tool_choice", f"{quoted(choice.name)} is one of Anthropic's own tools")
    return ToolChoice("required", frozenset([choice.name]), parallel)


def _name(tool: Json) -> str | None:
    """Some of Anthropic's own tools have none."""
    return name if isinstance(name := tool.get("name"), str) else None


def _is_anthropics(tool: Json, where: str) -> bool:
    """Such a tool comes with no schema: only Anthropic's models know how to call it."""
    return kind_of(tool, where, default="custom") != "custom" and "input_schema" not in tool
