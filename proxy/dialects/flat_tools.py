"""The model knows only flat function tools. Custom tools and namespaces are flattened, then restored on the way out.

A custom tool becomes a function of one string, `input`. A tool in a namespace is named `namespace__tool`.
"""

import json
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import PlainValidator
from pydantic_core import PydanticCustomError

from engine_adapter import Json
from parsers import LARK_KEYWORD, RUST_PATTERNS_KEYWORD
from proxy.dialects.wire import Name, Wire, invalid
from proxy.request import Tool


class FunctionTool(Wire):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Grammar(Wire):
    syntax: Literal["lark", "regex"]
    definition: str


class AllowedTools(Wire):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Json]


def _mode_or_object(choice: object) -> object:
    if choice in ("none", "auto", "required") or isinstance(choice, dict):
        return choice
    raise PydanticCustomError("tool_choice", "Input should be 'none', 'auto', 'required' or an object")


OpenAiChoice = Annotated[Literal["none", "auto", "required"] | Json, PlainValidator(_mode_or_object)]
"""`tool_choice`. Chat and Responses differ only in the shape of the object."""


@dataclass(frozen=True, slots=True)
class Origin:
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    @property
    def flat_name(self) -> str:
        return f"{self.namespace.removesuffix('__')}__{self.name}" if self.namespace else self.name


class FlatTools:
    def __init__(self) -> None:
        self.tools: list[Tool] = []
        self._offers: dict[str, tuple[Origin, Tool]] = {}
        self._by_own_name: dict[str, list[str]] = {}
        self._by_namespace: dict[str | None, list[str]] = {}

    def add_function(self, tool: FunctionTool, namespace: str | None = None) -> None:
        origin = Origin(tool.name, namespace)
        self._add(origin, Tool(origin.flat_name, tool.description, tool.parameters, tool.strict))

    def add_custom(
        self, name: str, description: str | None, grammar: Grammar | None, namespace: str | None = None
    ) -> None:
        origin, shown, enforced = Origin(name, namespace, is_custom=True), _taking(), None
        if grammar and grammar.syntax == "regex":
            shown = _taking(pattern=f"^(?:{grammar.definition})$")
            enforced = shown | {RUST_PATTERNS_KEYWORD: True}
        elif grammar:
            shown = _taking(description=f"Text that follows this Lark grammar:\n{grammar.definition}")
            enforced = _taking(**{LARK_KEYWORD: grammar.definition.removeprefix("\ufeff")})
        self._add(origin, Tool(origin.flat_name, description, shown, strict=True, enforced=enforced))

    def origin(self, flat_name: str) -> Origin:
        return self._offers[flat_name][0] if flat_name in self._offers else Origin(flat_name)

    def flat_name(self, name: str, namespace: str | None) -> str:
        """`tool_choice` has no field for a namespace, so a name that only one tool has is enough."""
        namesakes = self._by_own_name.get(name, [])
        return namesakes[0] if not namespace and len(namesakes) == 1 else Origin(name, namespace).flat_name

    def flat_names_in(self, namespace: str) -> list[str]:
        return self._by_namespace.get(namespace, [])

    def _add(self, origin: Origin, tool: Tool) -> None:
        name = tool.name
        if self._offers.get(name) == (origin, tool):
            return  # A search for tools finds the same one again. Two that differ are left for the policy to refuse.
        self._offers[name] = origin, tool
        self.tools.append(tool)
        self._by_own_name.setdefault(origin.name, []).append(name)
        self._by_namespace.setdefault(origin.namespace, []).append(name)


def _taking(**keywords: str) -> Json:
    """A custom tool's parameters: one string, with these keywords."""
    text = {"type": "string", **keywords}
    return {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}


def check_hosted(tool: Json, where: str) -> None:
    """Hosted tools are left out in silence, so a function with a misspelt type must not pass for one."""
    if "function" in tool or ("name" in tool and "parameters" in tool):
        raise invalid(f"{where}.type", "Input should be 'function'")


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """The tool is strict, so a call that got this far has its string."""
    text: str = json.loads(arguments)["input"]
    return text
