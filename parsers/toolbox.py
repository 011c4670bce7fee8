"""The tools of a request, and which of them a name as written refers to."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from parsers.shape import ANYTHING, Shape

Tools = Sequence[Mapping[str, Any]]

_NAME = re.compile(r"\w[^\s<>{}()\[\]\"'`]*")
_NAMESPACE = re.compile(r"^(?:functions?|tools?|default_api|call)[._:/-]+", re.IGNORECASE)
_STUCK_HEADER = re.compile(r"(?:<\|.*|commentary|analysis|json|:\d+|[\s?:]+)$")
_CALL_NUMBER = re.compile(r"[._:-]\d+$")


class Toolbox:
    def __init__(self, tools: Tools | None) -> None:
        self.known = tools is not None
        functions = [tool.get("function", tool) for tool in tools or ()]
        self.shapes: dict[str, Shape] = {
            each["name"]: Shape(each.get("parameters") or True) for each in functions if "name" in each
        }

    def shape(self, name: str) -> Shape:
        return self.shapes.get(name, ANYTHING)

    def identify(self, written: str) -> str | None:
        """The declared tool that is meant, else the name itself, or None if it could be no tool's name."""
        if written in self.shapes:
            return written
        plain = _NAMESPACE.sub("", written.strip())
        readings = [written, plain, _STUCK_HEADER.sub("", plain)]
        readings.append(_CALL_NUMBER.sub("", plain))
        namespace, _, rest = plain.partition(".")
        if namespace == rest:
            readings.append(rest)
        for reading in readings:
            alike = [name for name in self.shapes if _letters(name) == _letters(reading)]
            if reading in alike or len(alike) == 1:
                return reading if reading in alike else alike[0]
        # Dialects flatten a tool in a namespace to `namespace__name`, and models drop the first part.
        namespaced = [name for name in self.shapes if name.endswith(f"__{plain}")]
        if len(namespaced) == 1:
            return namespaced[0]
        return written if _NAME.fullmatch(written) else None


def _letters(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()
