"""The tools of a request, and which of them a name as written refers to."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from parsers.schema.types import ANYTHING, SchemaTypes

ChatTools = Sequence[Mapping[str, Any]]

_NAME = re.compile(r"\w[^\s<>{}()\[\]\"'`]*")
_NAMESPACE = re.compile(r"^(?:functions?|tools?|default_api|call)[._:/-]+", re.IGNORECASE)
_STUCK_HEADER = re.compile(r"(?:<\|.*|(?<![_-])(?:commentary|analysis|json)|:\d+|(?<![\s?:])[\s?:]+)$")
_CALL_NUMBER = re.compile(r"[._:-]\d+$")
_CALL_ID = re.compile(r"[\W\d_]*|(?:call|toolu|chatcmpl-tool)[_-]?[a-zA-Z]*\d[a-zA-Z\d]*(?::\d+)?|[\da-f-]{24,}")
_PARTS = re.compile(r"[.:/]+")
_PUNCTUATION = re.compile(r"[\W_]+")


class ToolNames:
    """The request's tools, looked up by a name that the model may have garbled."""

    def __init__(self, tools: ChatTools | None) -> None:
        self.known = tools is not None
        """Whether the caller said which tools there are. If not, any name is taken on trust."""
        functions = [tool.get("function", tool) for tool in tools or ()]
        self.declared: dict[str, SchemaTypes] = {
            each["name"]: SchemaTypes(each.get("parameters") or True) for each in functions if "name" in each
        }
        """Each tool's name, with the types of its arguments."""

    def types_of(self, name: str) -> SchemaTypes:
        return self.declared.get(name, ANYTHING)

    def identify(self, written: str) -> str | None:
        """The declared tool that is meant, or else the name as written, or None if no tool could have that name."""
        if written in self.declared:
            return written
        plain = _NAMESPACE.sub("", written.strip())
        readings = [written, plain, _STUCK_HEADER.sub("", plain), _CALL_NUMBER.sub("", plain)]
        for reading in dict.fromkeys(readings):
            if reading in self.declared:
                return reading
            if len(alike := self._by_letters.get(_letters(reading), [])) == 1:
                return alike[0]
        if len(namespaced := self._by_last_parts.get(plain, [])) == 1:
            return namespaced[0]
        is_an_id = _CALL_ID.fullmatch(written) or _CALL_ID.fullmatch(plain)
        return written if _NAME.fullmatch(written) and not is_an_id else None

    def identify_called(self, written: str) -> str | None:
        """Like `identify`, for a name after a call's marker, where any namespace may come before it.

        A tool's name with a suffix, such as `weather.run`, gives None, since the suffix may change what is asked.
        """
        name = self.identify(written)
        if name is None or name in self.declared:
            return name
        for separator in _PARTS.finditer(name):
            if name[separator.end() :] in self.declared:
                return name[separator.end() :]
        plain = _NAMESPACE.sub("", name)
        return (
            None if any(plain[: separator.start()] in self.declared for separator in _PARTS.finditer(plain)) else name
        )

    def split_from_key(self, written: str) -> tuple[str, str] | None:
        """A tool's name and one of its keys, if `written` is those two run together in only one way."""
        cuts = [(written[:at].rstrip(), written[at:]) for at in range(1, len(written))]
        splits = [(name, key) for name, key in cuts if name in self.declared and key in self.declared[name].keys]
        return splits[0] if len(splits) == 1 else None

    @cached_property
    def _by_letters(self) -> dict[str, list[str]]:
        """The tools' names, by their spelling without case and punctuation."""
        names = defaultdict(list)
        for name in self.declared:
            names[_letters(name)].append(name)
        return names

    @cached_property
    def _by_last_parts(self) -> dict[str, list[str]]:
        """The tools' names, by what follows each `__`. Dialects flatten a namespace that way, and models drop it."""
        names = defaultdict(list)
        for name in self.declared:
            rest = name
            while rest := rest.partition("__")[2]:
                names[rest].append(name)
        return names


def _letters(name: str) -> str:
    return _PUNCTUATION.sub("", name).casefold()
