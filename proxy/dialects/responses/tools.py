"""The tools and `tool_choice` of a Responses request."""

from engine_adapter import Json
from proxy.dialects.flat_tools import FlatTools
from proxy.dialects.request_objects import ObjectWithPath, quoted, type_of, unsupported, with_paths
from proxy.dialects.tool_shapes import (
    RESPONSES_TOOL_TYPES,
    AllowedTools,
    NamedTool,
    OpenAiToolChoice,
    ToolHolder,
    add_responses_tool,
)
from proxy.request import ToolChoice

TOOL_ITEMS = ("additional_tools", "tool_search_output")
"""The types of the input items that offer more tools."""


class _ChosenTool(NamedTool):
    """A tool, or a whole namespace, that `tool_choice` names."""

    namespace: str | None = None


def read_tools(entries: list[Json], items: list[ObjectWithPath]) -> FlatTools:
    """The request's own tools, then those that its input items offer."""
    tools = FlatTools()
    for entry in with_paths(entries, "tools"):
        add_responses_tool(tools, *entry)
    for item, where in items:
        if item.get("type") in TOOL_ITEMS:
            for entry in with_paths(ToolHolder.read(item, where).tools, f"{where}.tools"):
                add_responses_tool(tools, *entry)
    return tools


def read_tool_choice(choice: OpenAiToolChoice, parallel: bool, tools: FlatTools) -> ToolChoice:
    if isinstance(choice, str):
        return ToolChoice(choice, parallel=parallel)
    kind = type_of(choice, "tool_choice")
    if kind in RESPONSES_TOOL_TYPES:
        return ToolChoice("required", frozenset(_flat_names(tools, choice, "tool_choice")), parallel)
    if kind != "allowed_tools":
        raise unsupported("tool_choice", f"{quoted(kind)} is a hosted tool, which cannot be run here")
    allowed = AllowedTools.read(choice, "tool_choice")
    entries = with_paths(allowed.tools, "tool_choice.tools")
    names = frozenset(name for entry in entries for name in _flat_names(tools, *entry))
    return ToolChoice(allowed.mode, names, parallel)


def _flat_names(tools: FlatTools, data: Json, where: str) -> list[str]:
    """The names that an entry of `tool_choice` permits: several for a namespace, and none for a hosted tool."""
    kind = type_of(data, where)
    if kind not in RESPONSES_TOOL_TYPES:
        return []
    chosen = _ChosenTool.read(data, where)
    members = tools.flat_names_in(chosen.name) if kind == "namespace" else []
    return members or [tools.flat_name(chosen.name, chosen.namespace)]
