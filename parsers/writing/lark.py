"""Building an llguidance Lark grammar, rule by rule."""

import json
import re
from collections.abc import Iterable, Mapping

from parsers.writing.schemas import Json, for_guidance

ANY_TEXT = "/(?s:.*)/"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def either(options: Iterable[str]) -> str:
    return "(" + " | ".join(option or '""' for option in dict.fromkeys(options)) + ")"


class Lark:
    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self._ids = marker_ids
        self._splitter = re.compile(
            f"({'|'.join(map(re.escape, sorted(marker_ids, key=len, reverse=True))) or '(?!)'})"
        )
        self._rules: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}

    def text(self, start: str) -> str:
        return "".join(f"{name}: {body}\n" for name, body in {"start": start, **self._rules}.items())

    def reserve(self) -> str:
        """A name for a rule that may refer to itself."""
        self._rules[name := f"r{len(self._rules)}"] = ""
        return name

    def define(self, name: str, body: str) -> str:
        self._rules[name] = body.strip() or '""'
        return name

    def rule(self, body: str, kind: str = "r{}") -> str:
        if (body, kind) not in self._names:
            self._names[body, kind] = self.define(kind.format(len(self._rules)), body).removesuffix("[lazy]")
        return self._names[body, kind]

    def terminal(self, body: str) -> str:
        return self.rule(body, "T{}")

    def json(self, schema: Json) -> str:
        return self.rule(f"%json {for_guidance(schema)}")

    def markup(self, text: str) -> str:
        """Our own text, in which a marker is its own token."""
        parts = enumerate(self._splitter.split(text))
        return " ".join(f"<[{self._ids[part]}]>" if at % 2 else quoted(part) for at, part in parts if part)

    def split_at_token(self, text: str) -> tuple[str, str]:
        """The ordinary text that markup begins with, and the rest."""
        lead = self._splitter.split(text, maxsplit=1)[0]
        return lead, text[len(lead) :]

    def up_to(self, closer: str, text: str = ANY_TEXT) -> str:
        """Text that matches the terminal expression `text`, then `closer`, which it does not contain."""
        lead, rest = self.split_at_token(closer)
        if rest:
            return f"{self.terminal(f'({text}) {quoted(lead)}')} {self.markup(rest)}"
        if text != ANY_TEXT:
            text = self.terminal(f"({text}) & ~({ANY_TEXT} {quoted(closer.strip())} {ANY_TEXT})")
        return self.rule(f"{text} {quoted(closer)}", "r{}[lazy]")
