"""Finding markup in a reply's content, which shows that the reply was read in the wrong format.

Nothing here knows a format. What Markdown sets apart as code or as a quotation is never a leak. The patterns for that
are rougher than `reading/markdown.py` on purpose. That module follows a text line by line in Python, to judge one
marker exactly. These run over every reply, so they must be cheap, and to miss a leak only loses a warning.
"""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Literal

from parsers.tool_names import ChatTools

Leak = Literal["call", "special_token"]

_WINDOW_CHARACTERS = 8192
_FENCE = re.compile(r"^[ \t>]*(?:(?:[-+*]|\d{1,9}[.)])[ \t]+)?(`{3,}(?![^\n]*`)|~{3,})([^\n]*)", re.MULTILINE)
_QUOTED = re.compile(
    r"(?:\A\n*|\n\n)(?:(?: {4}|\t)[^\n]*\n*)+"  # indented code
    r"|^[ \t]*(?:>[ \t>]|\|)[^\n]*"  # a block quote, or a table's row
    r'|^(?:[^\n"“«「<{\[]|"[^\n"<{\[]*"|[“«「][^\n”»」<{\[]*[”»」])*+["“«「][^\n]*'  # a quotation that is open
    r"|<code>[^\n]{0,256}?</code>"
    r"|(?<!`)(`++)(?:(?!\n\n).){1,1024}?(?<!`)\1(?!`)",  # a code span
    re.MULTILINE | re.DOTALL,
)
_IDEOGRAPH = r"\u3000-\u9fff\uac00-\ud7af\uff00-\uff5b"
_WORDS_BEFORE = re.compile(rf"""(?:[\w,:;] [(*]*|(?<![^\s(])["'“‘«]|[{_IDEOGRAPH}])\Z""")
_WORDS_AFTER = re.compile(rf""" [\w(]|["'”’».,;:!?)*{_IDEOGRAPH}]""")

_BEFORE_ARGUMENTS = (
    r"""(?:<[^<>\n]{1,80}>|\[[A-Z_]{2,32}\]|"\w+"\s*:|\w+="\w*"|:\d+|json|commentary|Action Input|[\s"',:>]){0,24}+"""
)
"""Matches whatever stands between a tool's name and its arguments, in any format."""
_OBJECT = re.compile(_BEFORE_ARGUMENTS + r"""\{\s*(?:\}|(?:\\?["'])?([\w.-]{1,64})(?:\\?["'])?\s*:)""")
_ONLY_MARKUP = re.compile(r"""["']?(?:\S|\s(?!\w+\s)){0,160}""")
_TAGGED_KEY = re.compile(r"""(?:<|=["']?|key[^<>\s]*>)(?=([\w.-]+)["'<>])""")
_AFTER_ARGUMENTS = re.compile(r'\},\s*"name":\s*"\Z')
_KEYWORD = re.compile(r"\(\s*(?:(\w+)\s*=|\)\s*[\],<])")
_BEFORE_A_PYTHON_CALL = re.compile(r"(?:^|[\[>]|\),)[ \t]*\Z", re.MULTILINE)
_MARKED_CALL = re.compile(
    r"[<\[][^<>\[\]\n]{0,24}(?:(?:tool|function)[_▁ ]?call|invoke name=|function=)[^<>\[\]\n]{0,80}[>\]]"
    r"\s*(?:\[?\s*\{|<[^/<>]|(?<=[\"\w]>)\s*</(?:function|invoke)>|[\w.-]+\s*(?:\{|</))",
    re.IGNORECASE,
)


class LeakWatch:
    """Looks through a reply's content for a call or a special token, keeping only a few paragraphs at a time."""

    def __init__(self, tools: ChatTools, special_tokens: Collection[str]) -> None:
        self._tools, self._special_tokens = tools, frozenset(special_tokens)
        self._unread, self._fence = "", ""
        self._found: set[Leak] = set()

    def add(self, text: str) -> None:
        self._unread += text
        if len(self._unread) > _WINDOW_CHARACTERS:
            text, start = self._unread, 0
            while len(text) - start > _WINDOW_CHARACTERS:
                breaks = (
                    text.rfind(gap, start + _WINDOW_CHARACTERS // 2, start + _WINDOW_CHARACTERS)
                    for gap in ("\n\n", "\n", ". ", " ")
                )
                end = next((at for at in breaks if at >= 0), start + _WINDOW_CHARACTERS)
                self._read(text[start:end])
                start = end
            self._unread = text[start:]

    def finish(self) -> Leak | None:
        """What leaked, if anything did. A call is reported in preference to a special token."""
        self._read(self._unread)
        self._unread = ""
        return min(self._found, default=None)

    def _read(self, text: str) -> None:
        for part in self._outside_fences(text):
            # Few replies hold any markup, so quotations are looked for only in those.
            if self._leak_in(part) and (leak := self._leak_in(_QUOTED.sub("`\n", part))):
                self._found.add(leak)

    def _outside_fences(self, text: str) -> Iterator[str]:
        start = 0
        for fence in _FENCE.finditer(text) if "```" in text or "~~~" in text else ():
            if not self._fence:
                yield text[start : fence.start()]
                self._fence = fence[1]
            elif fence[1].startswith(self._fence) and not fence[2].strip():
                self._fence, start = "", fence.end()
        if not self._fence:
            yield text[start:]

    def _leak_in(self, text: str) -> Leak | None:
        if self._tools and any(sign in text for sign in "{(<") and _holds_a_call(text, self._tools):
            return "call"
        spans = _spans_of(self._special_tokens, text)
        return "special_token" if any(not _is_mentioned(text, *span) for span in spans) else None


def _spans_of(tokens: frozenset[str], text: str) -> Iterator[tuple[int, int]]:
    """Find the tokens in the text. One regex of thousands of tokens would hold up the event loop while it compiled."""
    beginnings, lengths = _index(tokens)
    for at in (found.start() for found in beginnings.finditer(text)) if tokens else ():
        yield from ((at, at + length) for length in lengths if text[at : at + length] in tokens)


@lru_cache(maxsize=32)
def _index(tokens: frozenset[str]) -> tuple[re.Pattern[str], set[int]]:
    return re.compile("|".join({re.escape(token[:3]) for token in tokens})), set(map(len, tokens))


def _is_mentioned(text: str, start: int, end: int) -> bool:
    """Whether this stretch stands as a word in a sentence does, or between quotation marks."""
    return bool(_WORDS_BEFORE.search(text, max(start - 8, 0), start) and _WORDS_AFTER.match(text, end))


def _holds_a_call(text: str, tools: ChatTools) -> bool:
    """Look for a call marker and then a body, or for a tool's name with only markup before one of its keys."""
    if _MARKED_CALL.search(text):
        return True
    for function in (tool.get("function", tool) for tool in tools):
        name, at = function.get("name"), -1
        while name and (at := text.find(name, at + 1)) >= 0:
            if _begins_a_call(text, at, at + len(name), (function.get("parameters") or {}).get("properties") or ()):
                return True
    return False


def _begins_a_call(text: str, start: int, end: int, keys: Collection[str]) -> bool:
    """Whether the tool's name, which stands from `start` to `end`, is followed by arguments."""
    before = text[max(start - 16, 0) : start]
    if keyword := _KEYWORD.match(text, end):
        return bool(_BEFORE_A_PYTHON_CALL.search(before)) and (keyword[1] is None or keyword[1] in keys)
    if arguments := _OBJECT.match(text, end):
        return arguments[1] is None or arguments[1] in keys
    if before.endswith((">", "=", '="', "='")) and (markup := _ONLY_MARKUP.match(text, end)):
        return any(key in keys for key in _TAGGED_KEY.findall(markup[0]))
    return text.startswith('"', end) and bool(_AFTER_ARGUMENTS.search(before)) and '"arguments"' in text
