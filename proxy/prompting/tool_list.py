"""The tools that a template is given: the client's own, changed only where it would refuse one or leave part out."""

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

_SWITCH = re.compile(r"/(?<!\S/)[a-z_]{2,32}(?!\S)")
_MOST_SWITCHES, _MOST_REMEMBERED = 64, 256


def tool_list(tools: Sequence[Json], traits: TemplateTraits) -> list[Json]:
    if not (traits.shows_tools and traits.bare_tools):
        tools = [tool | {"function": filled(tool["function"])} for tool in tools]
    if traits.shows_tools and traits.hidden_parameters:
        tools = [tool | {"function": _spelled_out(tool["function"], traits.hidden_parameters)} for tool in tools]
    return list(tools)


def filled(function: Json) -> Json:
    """Some templates read a description and parameters without looking whether they are there."""
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    return function | {"description": function.get("description") or "", "parameters": parameters}


def _spelled_out(function: Json, hidden: Collection[str]) -> Json:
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


class Switches:
    """Some templates take orders from the system message, in words like `/no_think`. One may hide the tools."""

    def __init__(self, renderer: Renderer, variables: Mapping[str, Any]) -> None:
        self._renderer, self._variables = renderer, variables
        self._hides: dict[str, bool] = {}

    async def hide(self, tools: Sequence[Json], messages: Sequence[Message], headers: Headers) -> bool:
        leading = takewhile(lambda message: message.role in SYSTEM_ROLES, messages)
        system = "\n".join(message.content for message in leading if isinstance(message.content, str))
        switches = " ".join(sorted({found[0] for found in islice(_SWITCH.finditer(system), _MOST_SWITCHES)}))
        if not switches:
            return False
        if (hides := self._hides.get(switches)) is None:
            chat = [{"role": "system", "content": switches}, *PROBES["question"]]
            asked = Conversation(chat, PROBE_TOOLS, template_kwargs=self._variables)
            prompt = await unless_refused(self._renderer.render_text(asked, headers))
            if len(self._hides) >= _MOST_REMEMBERED:
                self._hides.clear()
            hides = self._hides[switches] = prompt is not None and PROBE_DESCRIPTION not in prompt
        # Whoever turns the template's list off may have written their own.
        return hides and not all(f'"{tool["function"]["name"]}"' in system for tool in tools)
