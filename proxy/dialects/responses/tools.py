"""Responses tools and `tool_choice`. Hosted tools are left out of the prompt: nothing here could run them."""

from dataclasses import replace

from pydantic import Field

from engine_adapter import Json
from proxy.dialects.flat_tools import AllowedTools, FlatTools, FunctionTool, Grammar, OpenAiChoice, check_hosted
from proxy.dialects.wire import Name, Wire, each, kind_of, quoted, unsupported
from proxy.request import Tool, ToolChoice

TOOL_ITEMS = ("additional_tools", "tool_search_output")
"""Input items that offer more tools."""

OFFERED = ("function", "custom", "namespace")


class _CustomTool(Wire):
    name: Name
    description: str | None = None
    format: Json = Field(default_factory=dict)


class _Tools(Wire):
    tools: list[Json]


class _Namespace(_Tools):
    name: Name
    description: str = ""


class _Named(Wire):
    name: Name
    namespace: str | None = None


def read_tools(tools: list[Json], items: list[tuple[Json, str]]) -> FlatTools:
    toolbox = FlatTools()
    _add_all(toolbox, tools, "tools")
    for item, where in items:
        if item.get("type") in TOOL_ITEMS:
            _add_all(toolbox, _Tools.read(item, where).tools, f"{where}.tools")
    return toolbox


def read_tool_choice(choice: OpenAiChoice, parallel: bool, toolbox: FlatTools) -> ToolChoice:
    if isinstance(choice, str):
        return ToolChoice(choice, parallel=parallel)
    kind = kind_of(choice, "tool_choice")
    if kind in OFFERED:
        return ToolChoice("required", frozenset(_names(toolbox, choice, "tool_choice")), parallel)
    if kind != "allowed_tools":
        raise unsupported("tool_choice", f"{quoted(kind)} is a hosted tool, which cannot be run here")
    allowed = AllowedTools.read(choice, "tool_choice")
    names = frozenset(name for tool in each(allowed.tools, "tool_choice.tools") for name in _names(toolbox, *tool))
    return ToolChoice(allowed.mode, names, parallel)


def echo_tools(tools: list[Json]) -> list[Json]:
    """Hosted tools were not offered, and may hold a client's secrets. A function has every field, sent or not."""
    return [
        tool | dict(FunctionTool.read(tool)) if tool["type"] == "function" else tool
        for tool in tools
        if tool["type"] in OFFERED
    ]


def echo_tool_choice(choice: OpenAiChoice) -> OpenAiChoice:
    if isinstance(choice, str) or choice["type"] != "allowed_tools":
        return choice
    return choice | {"mode": AllowedTools.read(choice).mode}


def _add_all(toolbox: FlatTools, tools: list[Json], path: str) -> None:
    for data, where in each(tools, path):
        if kind_of(data, where) != "namespace":
            _add(toolbox, data, where)
            continue
        namespace = _Namespace.read(data, where)
        first = len(toolbox.tools)
        for member in each(namespace.tools, f"{where}.tools"):
            _add(toolbox, *member, namespace.name)
        toolbox.tools[first : first + 1] = [_introducing(namespace, tool) for tool in toolbox.tools[first : first + 1]]


def _add(toolbox: FlatTools, data: Json, where: str, namespace: str | None = None) -> None:
    kind = kind_of(data, where)
    if kind == "function":
        toolbox.add_function(FunctionTool.read(data, where), namespace)
    elif kind == "custom":
        tool = _CustomTool.read(data, where)
        grammar = Grammar.read(tool.format, f"{where}.format") if tool.format.get("type") == "grammar" else None
        toolbox.add_custom(tool.name, tool.description, grammar, namespace)
    else:
        check_hosted(data, where)


def _introducing(namespace: _Namespace, tool: Tool) -> Tool:
    """A namespace's description can be pages long, so only its first tool carries it."""
    return replace(tool, description="\n\n".join(filter(None, [namespace.description, tool.description])) or None)


def _names(toolbox: FlatTools, data: Json, where: str) -> list[str]:
    kind = kind_of(data, where)
    if kind not in OFFERED:
        return []
    tool = _Named.read(data, where)
    members = toolbox.flat_names_in(tool.name) if kind == "namespace" else []
    return members or [toolbox.flat_name(tool.name, tool.namespace)]
