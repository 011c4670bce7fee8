"""llguidance's Lark, which knows tokens, compiles JSON Schema itself, and can intersect terminals."""

import json
import re
from collections.abc import Mapping

from parsers.schema.special_keywords import LARK_KEYWORD, has_grammar
from parsers.schema.walk import Json
from parsers.writing.regex_tree import SURROGATES, Chars
from parsers.writing.rules import Detail, Rules, either
from parsers.writing.scalars import STRING_FORMATS
from parsers.writing.schemas import for_guidance

ANY_TEXT = "/(?s:.*)/"
_STRING_KEYWORDS = {"pattern", "format", "minLength", "maxLength"}


def lark_regex(pattern: str, ascii_classes: str = "") -> str:
    """The pattern, escaped to stand between Lark's slashes.

    Classes match any script, but for those whose letters are in `ascii_classes`, such as `d` for digits.
    """
    from llguidance import regex_to_lark  # It is slow to import, and a program that only parses never needs it.

    return regex_to_lark(pattern, ascii_classes)


class Lark(Rules):
    """Writes a grammar in Lark, for the bundled engine."""

    details = (Detail(),)

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        super().__init__()
        self._ids = marker_ids
        self._splitter = re.compile(
            f"({'|'.join(map(re.escape, sorted(marker_ids, key=len, reverse=True))) or '(?!)'})"
        )

    def text(self, start: str) -> str:
        return "".join(f"{name}: {body}\n" for name, body in {"start": start, **self._rules}.items())

    def quoted(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""

    def characters(self, allowed: Chars) -> str:
        return "/[" + "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in (allowed - SURROGATES).ranges) + "]/"

    def json(self, schema: Json) -> str | None:
        return None if has_grammar(schema) else self.rule(f"%json {for_guidance(schema)}")

    def markup(self, text: str) -> str:
        """A marker that has a token of its own must be that token."""
        parts = enumerate(self._splitter.split(text))
        return " ".join(f"<[{self._ids[part]}]>" if at % 2 else self.quoted(part) for at, part in parts if part)

    def string(self, node: Json, quote: str, closer: str = "") -> str:
        if LARK_KEYWORD in node or not node.keys() & _STRING_KEYWORDS:
            return super().string(node, quote, closer)
        if quote == '"':
            return self.rule(
                f"%json {for_guidance({key: node[key] for key in node.keys() & {'type', *_STRING_KEYWORDS}})}"
            )
        return self.terminal(rf""""'" ({self._raw_text(node)} & /[^'\\\x00-\x1f]*/) "'" """)

    def raw(self, node: Json, closer: str) -> str:
        if LARK_KEYWORD in node:
            # Intersecting a client's grammar with anything can exceed the lexer's limit on work, which fails the
            # request.
            return self.up_to(closer, self.free_of(node, closer.strip() or closer))
        text = self._raw_text(node)
        if text != ANY_TEXT and not self._split_at_token(closer)[1]:
            text = self.terminal(f"({text}) & ~({ANY_TEXT} {self.quoted(closer.strip())} {ANY_TEXT})")
        return self.up_to(closer, text)

    def unclosed(self, node: Json, opener: str) -> str:
        """The lexer cannot back out of a spelled marker, so the text must not begin one."""
        text, (spelled, _) = self._raw_text(node), self._split_at_token(opener)
        if LARK_KEYWORD in node:
            return self.free_of(node, spelled[:1])
        return self.terminal(f"({text}) & ~({ANY_TEXT} {self.quoted(spelled[0])} {ANY_TEXT})" if spelled else text)

    def up_to(self, closer: str, text: str = ANY_TEXT) -> str:
        """Text that matches the terminal expression `text`, up to the first `closer` after it."""
        lead, rest = self._split_at_token(closer)
        if rest:
            return f"{self.terminal(f'({text}) {self.quoted(lead)}')} {self.markup(rest)}"
        return self.rule(f"{text} {self.quoted(closer)}", "r{}[lazy]")

    def _split_at_token(self, text: str) -> tuple[str, str]:
        """Split markup into the ordinary text before its first marker token, and the rest."""
        lead = self._splitter.split(text, maxsplit=1)[0]
        return lead, text[len(lead) :]

    def _raw_text(self, node: Json) -> str:
        """A terminal expression for a string that is written with no escapes."""
        if "enum" in node:
            return either(map(self.quoted, node["enum"]))
        parts = []
        if pattern := node.get("pattern"):
            start, end = "" if pattern.startswith("^") else "(?s:.*)", "" if pattern.endswith("$") else "(?s:.*)"
            unanchored = re.sub(r"(?<![\\\[])\^|(?<!\\)\$(?![^\[]*\])", "", pattern)
            parts.append(f"/{start}(?:{lark_regex(unanchored, 'dw')}){end}/")
        if node.get("format") in STRING_FORMATS:
            parts.append(f"/{lark_regex(STRING_FORMATS[node['format']], 'd')}/")
        if "minLength" in node or "maxLength" in node:
            parts.append(f"/(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})/")
        return " & ".join(parts) or ANY_TEXT
