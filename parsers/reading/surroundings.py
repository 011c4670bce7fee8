"""Telling a marker that is being talked about from one that is being used, by the text around it."""

import re

from parsers.markers import markers
from parsers.reading.tape import Reading, Tape

_SIGNS = re.compile(r'```+|\\.|[`"\n\[\]{}]')
_BEFORE_A_MENTION = frozenset(" \t`'\"“‘(*")
_AFTER_A_MENTION = frozenset(" \t`'\"”’).,;:!?*")
_QUOTE_PAIRS = {"`": "`", '"': '"', "'": "'", "“": "”", "‘": "’"}
_REST_OF_A_CODE_SPAN = re.compile(r"[^`\n]*")


class Surroundings:
    """Of one span of text. Each question is about the marker that comes next on the tape."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._start = self._scanned = tape.offset
        self._in_fence = self._in_span = self._in_string = False
        self._is_json: bool | None = None
        self._depth = 0
        self.mentions_markup = False
        """An opener was kept as text, so the markers that go with it are text too."""

    def skip_structure(self) -> None:
        self._start = self._scanned = self._tape.offset

    def in_code(self) -> bool:
        """Inside a Markdown code span or fence, or a string of a JSON answer."""
        text, self._scanned = self._tape.since(self._scanned), self._tape.offset
        if self._is_json is None and text.strip():
            self._is_json = text.lstrip()[0] in "{["
        for sign in _SIGNS.findall(text):
            if sign == "\n":
                self._in_span = self._in_string = False
            elif sign == '"' or self._in_string:
                self._in_string ^= sign == '"' and bool(self._is_json and self._depth)
            elif sign[0] == "`":
                self._in_fence ^= len(sign) > 1
                self._in_span = sign == "`" and not (self._in_span or self._in_fence)
            elif sign in "[]{}":
                self._depth = max(self._depth + (1 if sign in "[{" else -1), 0)
        return self._in_fence or self._in_span or self._in_string

    def in_data(self) -> bool:
        """A member of some list or object that is itself only text."""
        return self.in_code() or (self._depth > 0 and self._line().rstrip()[-1:] in ("", *":,["))

    def in_sentence(self) -> bool:
        line = self._line()
        return line.rstrip()[-1:] not in ("", ".", "!", "?") and line[-1] in _BEFORE_A_MENTION

    def words_follow(self, marker: str) -> Reading[bool]:
        return (yield from self._after(marker)) in _AFTER_A_MENTION

    def is_mention(self, marker: str) -> Reading[bool]:
        """Set off on both sides, as a word is; or in code that goes on."""
        line, after = self._line(), (yield from self._after(marker))
        set_off = bool(line.strip()) and line[-1] in _BEFORE_A_MENTION and after in _AFTER_A_MENTION
        return set_off or (self.in_code() and bool(after))

    def is_quoted(self, marker: str) -> Reading[bool]:
        """The stricter test, for a marker that ends reasoning: between quotes, or in a code span that then closes."""
        tape, before = self._tape, self._tape.behind(2).rjust(2)
        if before[1] in _QUOTE_PAIRS and before[0] in " \n(":
            return (yield from self._after(marker)) == _QUOTE_PAIRS[before[1]]
        if not (self.in_code() and self._in_span):
            return False
        start = tape.offset
        rest = yield from tape.run(_REST_OF_A_CODE_SPAN, len(marker) + 24)
        closes = yield from tape.next(markers("`"))
        tape.rewind(start)
        return bool(closes) and not rest[-1].isspace()

    def _line(self) -> str:
        return self._tape.since(max(self._tape.offset - 80, self._start)).rpartition("\n")[2]

    def _after(self, marker: str) -> Reading[str]:
        start = self._tape.offset
        self._tape.take(marker)
        character = yield from self._tape.peek()
        self._tape.rewind(start)
        return character
