"""The tools and `tool_choice` of a Messages request.

System messages may add and remove tools as a conversation goes on. A template shows only one list of tools, so it gets
those that are on offer at the end.
"""

from engine_adapter import Json
from proxy.dialects.messages.body import MessagesToolChoice
from proxy.dialects.request_objects import (
    ObjectWithPath,
    RequestObject,
    invalid,
    missing,
    quoted,
    read_by_type,
    unsupported,
    with_paths,
)
from proxy.dialects.tool_shapes import NamedTool, is_hosted_by_anthropic, read_messages_tool
from proxy.request import Tool, ToolChoice

TOOL_CHANGES = ("tool_addition", "tool_removal")
"""The types of the blocks that add or remove a tool."""


class _ToolChangeBlock(RequestObject):
    """A block that adds or removes a tool. `tool` names it or defines it."""

    tool: Json


class _InlineToolDefinition(RequestObject):
    """A tool that is defined in such a block, and not in the request's `tools`."""

    definition: Json


_CHANGED_TOOLS: dict[str, type[NamedTool | _InlineToolDefinition]] = {
    "tool_reference": NamedTool,
    "tool_definition": _InlineToolDefinition,
}


def tools_on_offer(tools: list[Json], changes: list[ObjectWithPath]) -> list[ObjectWithPath]:
    """A tool that is defined again keeps its position, so that less of the prompt changes."""
    offered = list(with_paths(tools, "tools"))
    positions = {_name(tool): at for at, tool in enumerate(tools)}
    removed: set[str | None] = set()
    for block, where in changes:
        changed = read_by_type(_CHANGED_TOOLS, _ToolChangeBlock.read(block, where).tool, f"{where}.tool")
        name = changed.name if isinstance(changed, NamedTool) else _name(changed.definition)
        if block["type"] == "tool_removal":
            removed.add(name)
            continue
        removed.discard(name)
        if isinstance(changed, _InlineToolDefinition):
            at = positions.setdefault(name, len(offered))
            offered[at : at + 1] = [(changed.definition, f"{where}.tool.definition")]  # This replaces or appends.
        elif name not in positions:
            raise invalid(f"{where}.tool.name", f"no tool named {quoted(changed.name)} is defined before it")
    return [(tool, where) for tool, where in offered if _name(tool) not in removed]


def read_tools(offered: list[ObjectWithPath]) -> list[Tool]:
    return [read_messages_tool(*tool) for tool in offered if not is_hosted_by_anthropic(*tool)]


def read_tool_choice(choice: MessagesToolChoice, offered: list[ObjectWithPath]) -> ToolChoice:
    parallel = not choice.disable_parallel_tool_use
    if choice.type != "tool":
        return ToolChoice("required" if choice.type == "any" else choice.type, parallel=parallel)
    if choice.name is None:
        raise missing("tool_choice.name")
    if any(_name(tool) == choice.name and is_hosted_by_anthropic(tool, where) for tool, where in offered):
        raise unsupported("tool_choice", f"{quoted(choice.name)} is one of Anthropic's own tools")
    return ToolChoice("required", frozenset([choice.name]), parallel)


def _name(tool: Json) -> str | None:
    """Some of Anthropic's own tools have no name."""
    return name if isinstance(name := tool.get("name"), str) else None
