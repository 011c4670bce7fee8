"""GBNF, limited to what llama.cpp, xgrammar and llguidance all read alike.

No rule is recursive. llguidance's lexer never backs up, so it reads GBNF correctly only as one terminal.
"""

import re
import string
import sys

from parsers.markers import TAG
from parsers.schema.walk import Json
from parsers.writing.regex_tree import SURROGATES, Alternation, Chars, Regex, alternation, repeat, rewrite, series
from parsers.writing.rules import Detail, Rules, either

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})
_UNPRINTABLE = re.compile("([\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff])")
# llama.cpp ignores a whole grammar that has a count near 2,000.
_MAX_CLASS_REPEATS = 1500
# xgrammar tries every token of the vocabulary at each step of a counted choice.
_MAX_GROUP_REPEATS = 100
_NEVER_WRITTEN = "\x01"


class Gbnf(Rules):
    """Writes a grammar in GBNF, for an existing server."""

    details = (Detail(levels=10, orders=128), Detail(levels=5, orders=16), Detail(levels=3), Detail(levels=1))

    def text(self, start: str) -> str:
        return "".join(f"{name} ::= {body}\n" for name, body in {"root": start, **self._rules}.items())

    def quoted(self, text: str) -> str:
        parts = enumerate(_UNPRINTABLE.split(text))
        return " ".join(
            f"[{_escape_in_class(ord(part))}]" if at % 2 else f'"{part.translate(_ESCAPES)}"'
            for at, part in parts
            if part
        )

    def characters(self, allowed: Chars) -> str:
        negated = chr(sys.maxunicode) in allowed
        ranges = ((~allowed if negated else allowed) - SURROGATES).ranges or ((0, 0),)
        text = ""
        for low, high in ranges:
            # xgrammar would read a digit as part of an escape before it.
            follows_escape = text[-4:-2] == "\\x" and chr(low) in string.hexdigits
            text += f"\\x{low:02x}" if follows_escape else _escape_in_class(low)
            text += f"-{_escape_in_class(high)}" if high > low else ""
        return f"[^{text}]" if negated else f"[{text}]"

    def markup(self, text: str) -> str:
        """Write each marker so that it is spelled in ordinary tokens.

        llguidance turns a marker that is forced whole into its special token, and then refuses that token. An
        alternative after the marker's first character, which no model takes, keeps the marker from being forced.
        """
        parts = enumerate(TAG.split(text))
        spelled = (self._spelled_marker(part) if at % 2 else self.quoted(part) for at, part in parts if part)
        return " ".join(spelled)

    def regex(self, root: Regex) -> str:
        return super().regex(rewrite(root, repeated=_cheap_repeat))

    def raw(self, node: Json, closer: str) -> str:
        return f"{self.free_of(node, closer.strip() or closer)} {self.markup(closer)}"

    def unclosed(self, node: Json, opener: str) -> str:
        return self.free_of(node, opener[0])

    def _spelled_marker(self, marker: str) -> str:
        return self.terminal(f"{self.quoted(marker[0])} {either(map(self.quoted, (marker[1:], _NEVER_WRITTEN)))}")


def _cheap_repeat(part: Regex, least: int, most: int | None) -> Regex:
    """A repeat in the form that xgrammar masks a thousand times faster: runs of one class, with the rest between."""
    limit = _MAX_CLASS_REPEATS if isinstance(part, Chars) else _MAX_GROUP_REPEATS
    least = min(least, limit)
    if isinstance(part, Alternation) and isinstance(part.parts[0], Alternation):
        part = alternation(*part.parts[0].parts, *part.parts[1:])
    if _count_if_within(most, limit) is not None or not (
        isinstance(part, Alternation) and isinstance(part.parts[0], Chars)
    ):
        return repeat(part, least, _count_if_within(most, limit))
    plain, rest = part.parts[0], alternation(*part.parts[1:])
    first_run = repeat(plain, 0, _count_if_within(most and most - least, _MAX_CLASS_REPEATS))
    return series(repeat(part, least, least), first_run, repeat(series(rest, repeat(plain))))


def _count_if_within(count: int | None, limit: int) -> int | None:
    return count if count is not None and count <= limit else None


def _escape_in_class(code: int) -> str:
    """llguidance misreads `\\u`, so what is beyond a byte is written as it is."""
    if code > 0xFF:
        return "\ufffd" if chr(code) in SURROGATES else chr(code)
    return chr(code) if code < 0x80 and chr(code).isalnum() else f"\\x{code:02x}"
