"""The model knows only flat function tools. Custom tools and namespaces are flattened, then restored on the way out.

A custom tool becomes a function of one string, `input`. A tool in a namespace is named `namespace__tool`.
"""

import json
from dataclasses import dataclass
from typing import Literal

from engine_adapter.contract import Json
from proxy.dialects.wire import Name, Wire, invalid, quoted
from proxy.request import Tool


class FunctionTool(Wire):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Grammar(Wire):
    syntax: Literal["lark", "regex"]
    definition: str


@dataclass(frozen=True, slots=True)
class Origin:
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    @property
    def flat_name(self) -> str:
        return f"{self.namespace.removesuffix('__')}__{self.name}" if self.namespace else self.name


class Toolbox:
    def __init__(self) -> None:
        self.tools: list[Tool] = []
        self._origins: dict[str, Origin] = {}
        self._by_own_name: dict[str, list[Origin]] = {}
        self._by_namespace: dict[str | None, list[str]] = {}

    def add_function(self, tool: FunctionTool, namespace: str | None = None) -> None:
        name = self._register(Origin(tool.name, namespace))
        self.tools.append(Tool(name, tool.description, tool.parameters, tool.strict))

    def add_custom(
        self, name: str, description: str | None, grammar: Grammar | None, namespace: str | None = None
    ) -> None:
        text: Json = {"type": "string"}
        if grammar and grammar.syntax == "regex":
            text["pattern"] = f"^(?:{grammar.definition})$"
        elif grammar:
            text["description"] = f"Text that follows this Lark grammar:\n{grammar.definition}"
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
        name = self._register(Origin(name, namespace, is_custom=True))
        self.tools.append(Tool(name, description, schema, strict=True))

    def origin(self, name: str) -> Origin:
        """Takes a flat name, or a tool's own where only one namespace has it."""
        if name in self._origins:
            return self._origins[name]
        namesakes = self._by_own_name.get(name, [])
        return namesakes[0] if len(namesakes) == 1 else Origin(name)

    def flat_name(self, name: str, namespace: str | None) -> str:
        return (Origin(name, namespace) if namespace else self.origin(name)).flat_name

    def flat_names_in(self, namespace: str) -> list[str]:
        return self._by_namespace.get(namespace, [])

    def _register(self, origin: Origin) -> str:
        name = origin.flat_name
        if self._origins.setdefault(name, origin) != origin:
            raise invalid("tools", f"two different tools would both be named {quoted(name)}")
        self._by_own_name.setdefault(origin.name, []).append(origin)
        self._by_namespace.setdefault(origin.namespace, []).append(name)
        return name


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """A call by the tool's own name was not checked against its schema. Its arguments are then passed as they are."""
    text = json.loads(arguments).get("input")
    return text if isinstance(text, str) else arguments
