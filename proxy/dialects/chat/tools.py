"""The `tools` and `tool_choice` of a Chat request."""

from collections.abc import Sequence
from dataclasses import replace

from engine_adapter import Json, without_none
from proxy.dialects.flat_tools import FlatTools
from proxy.dialects.request_objects import quoted, type_of, unsupported, with_paths
from proxy.dialects.tool_shapes import AllowedTools, NamedTool, OpenAiToolChoice, add_chat_tool
from proxy.request import Tool, ToolChoice


def read_tools(entries: list[Json]) -> FlatTools:
    tools = FlatTools()
    for data, where in with_paths(entries, "tools"):
        add_chat_tool(tools, data, where)
    return tools


def with_original_entries(tools: Sequence[Tool], entries: Sequence[Json]) -> list[Tool]:
    """Give each function its entry as the client wrote it, since templates print all of its keys, in their order.

    Beside `function`, only `type` and `defer_loading` are kept. No server shows a template any other key.
    """
    by_name = {
        entry["function"]["name"]: without_none(
            type="function", function=without_none(**entry["function"]), defer_loading=entry.get("defer_loading")
        )
        for entry in entries
        if (entry.get("type") or "function") == "function"
    }
    return [replace(tool, written=by_name.get(tool.name)) for tool in tools]


def read_tool_choice(choice: OpenAiToolChoice, parallel: bool) -> ToolChoice:
    if isinstance(choice, str):
        return ToolChoice(choice, parallel=parallel)
    if (mode := choice.get("type")) in ("none", "auto", "required"):
        return ToolChoice(mode, parallel=parallel)  # This is not OpenAI's shape, but it has only one meaning.
    if choice.get("type") != "allowed_tools":
        return ToolChoice("required", frozenset([_tool_name(choice, "tool_choice")]), parallel)
    allowed = AllowedTools.read(choice.get("allowed_tools"), "tool_choice.allowed_tools")
    names = frozenset(_tool_name(*tool) for tool in with_paths(allowed.tools, "tool_choice.allowed_tools.tools"))
    return ToolChoice(allowed.mode, names, parallel)


def _tool_name(data: Json, where: str) -> str:
    kind = type_of(data, where, default="function")
    if kind not in ("function", "custom"):
        raise unsupported(where, f"a tool of type {quoted(kind)} cannot be run here")
    return NamedTool.read(data.get(kind), f"{where}.{kind}").name
