"""The model knows only flat function tools. Custom tools and namespaces are flattened, then restored on the way out.

A custom tool becomes a function of one string, `input`. A tool in a namespace is named `namespace__tool`.
"""

import json
from dataclasses import dataclass, replace
from typing import Literal

from engine_adapter import Json
from parsers import LARK_KEYWORD, RUST_PATTERNS_KEYWORD
from proxy.dialects.request_objects import RequestObject
from proxy.request import Tool


class ToolGrammar(RequestObject):
    """The grammar that a custom tool's input must follow."""

    syntax: Literal["lark", "regex"]
    definition: str


@dataclass(frozen=True, slots=True)
class ClientTool:
    """A tool as its client knows it, before it is flattened."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    @property
    def flat_name(self) -> str:
        return f"{self.namespace.removesuffix('__')}__{self.name}" if self.namespace else self.name


class FlatTools:
    """The tools of one request as flat functions, and the way back from each to the client's own tool."""

    def __init__(self) -> None:
        self.tools: list[Tool] = []
        self._by_flat_name: dict[str, tuple[ClientTool, Tool]] = {}
        self._by_own_name: dict[str, list[str]] = {}
        self._by_namespace: dict[str | None, list[str]] = {}

    def add_function(self, tool: Tool, namespace: str | None = None) -> None:
        client_tool = ClientTool(tool.name, namespace)
        self._add(client_tool, replace(tool, name=client_tool.flat_name) if namespace else tool)

    def add_custom(
        self, name: str, description: str | None, grammar: ToolGrammar | None, namespace: str | None = None
    ) -> None:
        shown, enforced = _input_schema(), None
        if grammar and grammar.syntax == "regex":
            shown = _input_schema(pattern=f"^(?:{grammar.definition})$")
            enforced = shown | {RUST_PATTERNS_KEYWORD: True}
        elif grammar:
            shown = _input_schema(description=f"Text that follows this Lark grammar:\n{grammar.definition}")
            enforced = _input_schema(**{LARK_KEYWORD: grammar.definition.removeprefix("\ufeff")})
        client_tool = ClientTool(name, namespace, is_custom=True)
        self._add(client_tool, Tool(client_tool.flat_name, description, shown, strict=True, enforced=enforced))

    def client_tool(self, flat_name: str) -> ClientTool:
        """The model may call a tool that was not offered. Its name then goes to the client as it is."""
        return self._by_flat_name[flat_name][0] if flat_name in self._by_flat_name else ClientTool(flat_name)

    def flat_name(self, name: str, namespace: str | None) -> str:
        """The namespace may be left out if only one tool has the name, since `tool_choice` has no field for it."""
        namesakes = self._by_own_name.get(name, [])
        return namesakes[0] if not namespace and len(namesakes) == 1 else ClientTool(name, namespace).flat_name

    def flat_names_in(self, namespace: str) -> list[str]:
        return self._by_namespace.get(namespace, [])

    def _add(self, client_tool: ClientTool, tool: Tool) -> None:
        name = tool.name
        # A client's search for tools may find the same tool again. Different tools with one name are both added,
        # and the policy refuses them.
        if self._by_flat_name.get(name) == (client_tool, tool):
            return
        self._by_flat_name[name] = client_tool, tool
        self.tools.append(tool)
        self._by_own_name.setdefault(client_tool.name, []).append(name)
        self._by_namespace.setdefault(client_tool.namespace, []).append(name)


def _input_schema(**keywords: str) -> Json:
    """A custom tool's parameters: one string, with these keywords."""
    text = {"type": "string", **keywords}
    return {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}


def custom_arguments(text: str) -> str:
    """The arguments of the function call that stands for a custom call with this input."""
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """The reverse of `custom_arguments`. A custom tool is strict, so an accepted call always has its `input`."""
    text: str = json.loads(arguments)["input"]
    return text
