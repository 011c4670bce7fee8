"""Telling a marker that is being talked about from one that is being used, by the text around it."""

import re
from unicodedata import east_asian_width

from parsers.markers import Markers
from parsers.reading.tape import Reading, Tape

# Three backticks open a block only at the start of a line, or with no more than a language after them.
# Tildes need both, and longer runs of them underline headings.
_BLOCK = r"(?P<block>^[ \t]*```+|(?:```+|^[ \t]*~~~)(?=[\w+#.-]*[ \t\r]*$))"
_SIGNS = re.compile(_BLOCK + r'|`+|\\.|["\n\[\]{}]', re.MULTILINE)
_FENCES = re.compile(_BLOCK + "|```+", re.MULTILINE)
_BEFORE_A_MENTION = frozenset(" \t`'\"“‘(*")
_AFTER_A_MENTION = frozenset(" \t`'\"”’).,;:!?*")
_QUOTE_PAIRS = {"`": "`", '"': '"', "'": "'", "“": "”", "‘": "’"}
_REST_OF_A_CODE_SPAN = re.compile(r"([^`\n]*)(`?)")
_GAPS_AND_RUNS = {sign: (re.compile(f"[^{sign}]*"), re.compile(f"{sign}*")) for sign in "`~"}
_LONGEST_CODE_SPAN = 24
_LONGEST_QUOTED_BLOCK = 2000
_MOST_MENTIONS = 8


class Surroundings:
    """Of one span of text. Each question is about the marker that comes next on the tape."""

    def __init__(self, tape: Tape, has_bare_calls: bool) -> None:
        self._tape, self._has_bare_calls = tape, has_bare_calls
        self._start = self._scanned = self._quoted_until = tape.offset
        self._fence = self._span = ""
        """The signs that opened the block, or the code span, that we are in."""
        self._in_string = False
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
        lines, newline, last_line = text.rpartition("\n")
        # Where brackets tell nothing, only a fence outlasts its line.
        if self._is_json or self._has_bare_calls:
            self._pass_all(_SIGNS, lines)
        elif "```" in lines or "~~~" in lines:
            self._pass_all(_FENCES, lines)
        self._pass_all(_SIGNS, newline + last_line)
        return bool(self._fence or self._span) or self._in_string

    def in_data(self) -> bool:
        """A member of some list or object that is itself only text."""
        return self.in_code() or (self._depth > 0 and self._line().rstrip()[-1:] in ("", *":,["))

    def in_sentence(self) -> bool:
        line = self._line()
        return line.rstrip()[-1:] not in ("", ".", "!", "?") and line[-1] in _BEFORE_A_MENTION

    def after_an_ideograph(self) -> bool:
        """Chinese and Japanese set no word off with spaces."""
        before = self._line()[-1:]
        return before.isalpha() and east_asian_width(before) == "W"

    def closing_quote(self) -> str | None:
        """Of a quotation that opens right before the marker."""
        before = self._tape.behind(2).rjust(2)
        return _QUOTE_PAIRS.get(before[1]) if before[0] in " \n(" else None

    def words_follow(self, marker: str) -> Reading[bool]:
        return (yield from self._tape.peek(len(marker))) in _AFTER_A_MENTION

    def deep_in_a_span(self) -> bool:
        """Other text lies between the opening backtick and the marker, so the backtick may be a stray one."""
        return bool(self._span) and not self._in_string and not self.closing_quote()

    def span_stays_open(self) -> Reading[bool]:
        """Whether the paragraph ends before another backtick comes."""
        tape, start = self._tape, self._tape.offset
        gap, _ = _GAPS_AND_RUNS["`"]
        stays_open = "\n\n" in (yield from tape.run(gap, _LONGEST_QUOTED_BLOCK)) or (yield from tape.at_clean_stop())
        tape.rewind(start)
        return stays_open

    def is_mention(self, marker: str, expected: bool = False) -> Reading[bool]:
        """Set off on both sides, as a word is; or in code that goes on.

        Code may be left unclosed, so a marker that is `expected` here must also end its line or its code span.
        """
        if (yield from self._is_set_off(marker)):
            return True
        after = yield from self._tape.peek(len(marker))
        return self.in_code() and (after in ("\n", "`") if expected else bool(after))

    def is_quoted(self, marker: str, openers: Markers, closers: Markers) -> Reading[bool]:
        """The stricter test, for one of the `closers` of reasoning: to take it for text wrongly loses the answer."""
        tape = self._tape
        if quote := self.closing_quote():
            return (yield from tape.peek(len(marker))) == quote
        self.in_code()
        if self._fence:
            return tape.offset < self._quoted_until or (yield from self._closes_after_the_fence(closers))
        if self._span:
            rest, tick = (yield from tape.look(_REST_OF_A_CODE_SPAN, len(marker) + _LONGEST_CODE_SPAN)).groups()
            return bool(tick) and not rest[-1].isspace()
        is_in_a_sentence = self.in_sentence() or bool(openers.whole.search(self._line()))
        return is_in_a_sentence and (yield from self._closes_after_the_sentence(marker, closers))

    def _closes_after_the_fence(self, closers: Markers) -> Reading[bool]:
        """Whether the open fence closes soon, and reasoning after it."""
        tape, start = self._tape, self._tape.offset
        sign, limit = self._fence[0], start + _LONGEST_QUOTED_BLOCK
        gap, run = _GAPS_AND_RUNS[sign]
        while sign and len(sign) < len(self._fence) and tape.offset < limit:
            yield from tape.run(gap, limit - tape.offset)
            sign = yield from tape.run(run)
        end_of_block = tape.offset
        # A fence that names a language opens a block: it is the answer's own.
        closes = len(sign) >= len(self._fence) and not (yield from tape.peek()).isalnum()
        if closes and (yield from self._closes_later(closers)):
            self._quoted_until = end_of_block
        tape.rewind(start)
        return start < self._quoted_until

    def _closes_after_the_sentence(self, marker: str, closers: Markers) -> Reading[bool]:
        """Whether the sentence goes on past the marker, and reasoning closes later."""
        tape, start = self._tape, self._tape.offset
        tape.take(marker)
        after = yield from tape.peek()
        goes_on = after in (",", ".", ";", ")", "*", '"', "'") or (after == " " and (yield from tape.peek(1)).islower())
        closes = goes_on and (yield from self._closes_later(closers))
        tape.rewind(start)
        return closes

    def _closes_later(self, closers: Markers) -> Reading[bool]:
        """Read on to a closer that is not set off as a mention too."""
        tape = self._tape
        for _ in range(_MOST_MENTIONS):
            if not (closer := (yield from tape.until(closers))):
                return False
            if not (yield from self._is_set_off(closer)):
                return True
            tape.take(closer)
        return True

    def _is_set_off(self, marker: str) -> Reading[bool]:
        line = self._line()
        return bool(line.strip()) and line[-1] in _BEFORE_A_MENTION and (yield from self.words_follow(marker))

    def _pass_all(self, signs: re.Pattern[str], text: str) -> None:
        for sign in signs.finditer(text):
            self._pass(sign[0].lstrip(" \t"), may_open_a_block=bool(sign["block"]))

    def _pass(self, sign: str, may_open_a_block: bool) -> None:
        if sign == "\n":
            self._span, self._in_string = "", False
        elif sign == '"':
            self._in_string ^= bool(self._is_json and self._depth)
        elif self._in_string:
            return
        elif sign in ("`", "``") or (sign[0] == "`" and not (may_open_a_block or self._fence)):
            if not self._fence and self._span in ("", sign):
                self._span = "" if self._span else sign
        elif sign[0] in "`~":
            # A fence is closed only by one of its kind that is at least as long.
            self._span = ""
            if sign.startswith(self._fence):
                self._fence = "" if self._fence else sign
        elif sign in "[]{}":
            self._depth = max(self._depth + (1 if sign in "[{" else -1), 0)

    def _line(self) -> str:
        return self._tape.since(max(self._tape.offset - 80, self._start)).rpartition("\n")[2]
