"""The tools that a template is given. They are the client's own, unless the template would refuse or shorten one."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import islice, takewhile
from typing import Any

from engine_adapter import Conversation, Headers, Json
from parsers import PROBE_DESCRIPTION, PROBE_TOOLS, PROBES, TemplateTraits
from proxy.prompting.history import SYSTEM_ROLES
from proxy.prompting.renderers import Renderer, unless_refused
from proxy.request import Message

_COMMAND = re.compile(r"/(?<!\S/)[a-z_]{2,32}(?!\S)")
_MAX_COMMANDS = 64
_MAX_REMEMBERED = 256


def tool_list(tools: Sequence[Json], traits: TemplateTraits) -> list[Json]:
    if not (traits.shows_tools and traits.bare_tools):
        tools = [tool | {"function": with_empty_defaults(tool["function"])} for tool in tools]
    if traits.shows_tools and traits.hidden_parameters:
        tools = [
            tool | {"function": _with_schema_in_description(tool["function"], traits.hidden_parameters)}
            for tool in tools
        ]
    return list(tools)


def with_empty_defaults(function: Json) -> Json:
    """Add an empty description and schema where they are missing. Some templates fail without them."""
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    return function | {"description": function.get("description") or "", "parameters": parameters}


def _with_schema_in_description(function: Json, hidden: Collection[str]) -> Json:
    """If the template would skip one of the tool's parameters, put the whole schema in the description."""
    if not _has_a_property(function.get("parameters"), hidden):
        return function
    note = f"All of its parameters, as a JSON Schema: {json.dumps(function['parameters'], ensure_ascii=False)}"
    return function | {"description": "\n\n".join(filter(None, [function.get("description"), note]))}


def _has_a_property(schema: object, names: Collection[str]) -> bool:
    if not isinstance(schema, dict):
        return False
    properties = schema.get("properties") or {}
    inner = [*properties.values(), schema.get("items")]
    return any(name in properties for name in names) or any(_has_a_property(each, names) for each in inner)


class SlashCommands:
    """Finds out whether a command in the system message, in the style of `/no_think`, makes the template hide tools."""

    def __init__(self, renderer: Renderer, variables: Mapping[str, Any]) -> None:
        self._renderer, self._variables = renderer, variables
        self._hides: dict[str, bool] = {}

    async def would_hide(self, tools: Sequence[Json], messages: Sequence[Message], headers: Headers) -> bool:
        """Whether the model would not see these tools. Each new set of commands is tried on a probe."""
        leading = takewhile(lambda message: message.role in SYSTEM_ROLES, messages)
        system = "\n".join(message.content for message in leading if isinstance(message.content, str))
        commands = " ".join(sorted({found[0] for found in islice(_COMMAND.finditer(system), _MAX_COMMANDS)}))
        if not commands:
            return False
        if (hides := self._hides.get(commands)) is None:
            chat = [{"role": "system", "content": commands}, *PROBES["question"]]
            asked = Conversation(chat, PROBE_TOOLS, template_kwargs=self._variables)
            prompt = await unless_refused(self._renderer.render_text(asked, headers))
            if len(self._hides) >= _MAX_REMEMBERED:
                self._hides.clear()
            hides = self._hides[commands] = prompt is not None and PROBE_DESCRIPTION not in prompt
        # A client that turns the template's list off may have listed the tools in the system message itself.
        return hides and not all(f'"{tool["function"]["name"]}"' in system for tool in tools)
