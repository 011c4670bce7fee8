"""The one rule for whether a marker is used, or only mentioned. It looks at no word, so it holds in any language.

- In code, a quotation or a table cell, a marker is text.
- With text on both sides of it on its line, or spelled in ordinary tokens, a marker is ambiguous. An ambiguous opener
  is text until a call's body has begun.
- A closer of reasoning acts at once, unless it is quoted or set off like a word. Then it acts only if it is the last.
"""

import re
from enum import Enum, auto
from unicodedata import category

from parsers.markers import MarkerSet, marker_set
from parsers.reading.markdown import LeafBlock, MarkdownScanner, is_quotation_mark
from parsers.reading.tape import ReaderContext, Reading

_MAX_LOOKAHEAD = 2000
_MAX_LOOKBEHIND = 80
_BLANKS = re.compile(r"[^\S\n]*")
_LINE = re.compile(r"[^\n]*")
_UP_TO_A_BACKTICK, _BACKTICKS = re.compile(r"[^\n`]*"), re.compile("`*")
_SPAN_CLOSER = re.compile(r"`+|</(?:code|pre)")
_OPENING_APOSTROPHE = re.compile(r"(?:^|[\s(\[:])'\Z")
_BEFORE_A_MEMBER = re.compile(r'(?:\[|":|["\]}\d],)\s*\Z')
"""Matches text after which a member of a JSON list or object would come."""
_NAME = re.compile(r"[\w.:-]*", re.ASCII)
_OBJECT_BEGUN = re.compile(r"""\[?\s*\{\s*(?:["']|\w+\s*:|$)""")
_KEY_BEGUN = re.compile(r"""\{\s*["'\w]""")
_WORDS_AFTER_MARKUP = re.compile(r'>\s*[^\W\d_][^<>{}"]*$')


class MarkerPlace(Enum):
    """Where in the Markdown a marker stands."""

    PROSE = auto()
    EDGE = auto()
    """On a line that may or may not be meant to go on with a block quote, a table or a list's fence."""
    CODE = auto()
    """In a fence, which may never close, or after an indent."""
    QUOTATION = auto()
    """In quotation marks, a block quote, a table's cell or a code span."""

    @property
    def is_quoted(self) -> bool:
        return self in (MarkerPlace.CODE, MarkerPlace.QUOTATION)


class Mentions:
    """Judges the markers in one stretch of text between two pieces of structure.

    The marker that a method judges comes next on the tape, and no method consumes it.
    """

    def __init__(self, context: ReaderContext, watched: MarkerSet, after_a_call: bool = False) -> None:
        self._tape, self._markers, self._tools, self._watched = context.tape, context.markers, context.tools, watched
        self._start = self._scanned = self._tape.offset
        self._scanner = MarkdownScanner()
        if after_a_call:
            self._scanner.read_call()
        self.has_mention = False
        """Whether an opener has stayed text. The markers that go with it then do too."""

    @property
    def may_be_in_a_span(self) -> bool:
        return bool(self._scan().spans)

    def pass_draft(self) -> None:
        """Note that a draft call was kept as text. Its own quotes and backticks open and close nothing around it."""
        self._scanner.read_call()
        self._scanner.has_text = True
        self._scanned = self._tape.offset
        self.has_mention = True

    def place(self, end: int | None = None, with_spans: bool = True) -> Reading[MarkerPlace]:
        """Where the next marker stands. A code span counts only if it closes after `end`, where the call ends."""
        text = self._scan()
        line = text.line
        if line.in_block_quote and not line.is_lazy:
            return MarkerPlace.QUOTATION
        if line.leaf in (LeafBlock.FENCE, LeafBlock.INDENTED_CODE):
            return MarkerPlace.CODE
        # A straight apostrophe opens a quotation only right before the marker.
        if text.quotations or (text.has_text and _OPENING_APOSTROPHE.search(self._behind(2))):
            return MarkerPlace.QUOTATION
        if with_spans and text.spans and (yield from self._span_closes(end)):
            return MarkerPlace.QUOTATION
        if line.leaf is LeafBlock.TABLE and text.has_text and self._behind(1) != "|":
            return MarkerPlace.QUOTATION
        is_edge = line.leaf is LeafBlock.TABLE or line.text.startswith("|") or line.in_block_quote or line.cuts_a_fence
        return MarkerPlace.EDGE if is_edge else MarkerPlace.PROSE

    def starts_a_line(self) -> bool:
        """Whether the marker starts its line, and is not a member of a JSON value that is spread over lines."""
        return not (self._scan().has_text or _BEFORE_A_MEMBER.search(self._behind(_MAX_LOOKBEHIND)))

    def is_alone(self, marker: str) -> Reading[bool]:
        """Whether the marker has its line to itself, and was not spelled in ordinary tokens."""
        return not (
            self._scan().has_text or self._tape.is_spelled_out(marker) or (yield from self._text_follows(marker))
        )

    def body_has_begun(self, opener: str) -> Reading[bool]:
        """Whether the model set out to write a call after this opener, though no valid call follows."""
        tape, markers, start = self._tape, self._markers, self._tape.offset
        starts_a_line, is_wrapper = not self._scan().has_text, opener in markers.wrappers.texts
        tape.take(opener)
        gap = yield from tape.skip_space()
        after_gap = tape.offset
        if not (has_begun := is_wrapper and bool((yield from tape.next(markers.wrapper_closers)))):
            has_begun = yield from self._call_goes_on()
            is_abutting = starts_a_line and not gap
            if has_begun or is_abutting or is_wrapper:
                yield from tape.take_while(_LINE, _MAX_LOOKAHEAD)
                line = tape.since(after_gap).rstrip().partition(opener)[0]
                has_begun |= is_abutting and line.endswith(tuple(markers.call_closers.texts))
                has_begun |= is_wrapper and any(each in line for each in markers.call_openers)
                # If the sentence goes on after the markup, this was an example with placeholders.
                has_begun &= "\n" in gap or not _WORDS_AFTER_MARKUP.search(line)
                has_begun |= is_abutting and bool(_KEY_BEGUN.match(line))
        tape.rewind(start)
        return has_begun

    def is_mentioned(self, marker: str, is_expected: bool = False) -> Reading[bool]:
        """Judge a marker that starts no call and ends no reasoning. An expected one bounds the answer or the turn."""
        if (self.has_mention or self._scan().after_fence or self._tape.is_spelled_out(marker)) and not is_expected:
            return True
        if (yield from self.is_quoted()):
            return True
        if is_expected and (yield from self._structure_follows(marker)):
            return False
        return self._scan().has_text and (yield from self._text_follows(marker))

    def is_quoted(self, with_spans: bool = True) -> Reading[bool]:
        return (yield from self.place(with_spans=with_spans)).is_quoted

    def opener_is_mentioned(self, marker: str, answer_has_begun: bool) -> Reading[bool]:
        """Judge an opener of reasoning. A wrong one would swallow the answer, so a word on one side is enough."""
        if self._tape.is_spelled_out(marker):
            return True
        if not answer_has_begun:
            return False
        follows_a_word = self._scan().has_text and ((before := self._behind(1)) == " " or before.isalnum())
        return (
            follows_a_word
            or (yield from self._character_after(marker)) == " "
            or (yield from self.is_mentioned(marker))
        )

    def closer_is_mentioned(self, marker: str) -> Reading[bool]:
        """Judge a closer of reasoning."""
        # At the start of a line only a fence can quote the closer, and most reasoning has no fence.
        if self._behind(1) == "\n" and not self._scanner.may_end_in_a_fence(self._tape.since(self._scanned)):
            return False
        if (yield from self.is_enclosed(marker)):
            return True
        # To look for the end of a span that began on another line would hold back the answer for a stray backtick.
        is_quoted = yield from self.is_quoted(with_spans=self._scan().has_text)
        return (is_quoted or (yield from self.is_set_off(marker))) and (yield from self._comes_again(marker))

    def is_set_off(self, marker: str) -> Reading[bool]:
        """Whether spaces, emphasis or a table's bars set the marker off like a word, or its opener is on its line."""
        if not self._scan().has_text:
            return False
        before, line = self._behind(1), self._behind(_MAX_LOOKBEHIND).rpartition("\n")[2]
        if any(opener in line for opener in self._markers.reasoning_openers):
            return True
        if before.isspace():
            after = yield from self._character_after(marker)
            # A sign that could begin Markdown is more likely to be the answer's first character.
            return after not in ("", "*", "#", '"') and category(after) in ("Zs", "Po", "Pe")
        return before in "*_|" and before == (yield from self._character_after(marker))

    def is_enclosed(self, marker: str) -> Reading[bool]:
        """Whether the marker is all that a code span or a quotation holds."""
        text = self._scan()
        return bool(text.spans or text.quotations) and (yield from self._is_between_marks(marker))

    def _scan(self) -> MarkdownScanner:
        """Bring the scanner up to the reading position."""
        if (offset := self._tape.offset) > self._scanned:
            self._scanner.read(self._tape.since(self._scanned))
            self._scanned = offset
        return self._scanner

    def _behind(self, count: int) -> str:
        return self._tape.since(max(self._tape.offset - count, self._start))

    def _character_after(self, marker: str) -> Reading[str]:
        return self._tape.peek(len(marker))

    def _call_goes_on(self) -> Reading[bool]:
        """Read on after an opener, and return whether an object begins there, or a name with markup beside it."""
        tape, markers = self._tape, self._markers
        if has_markup := bool((yield from tape.accept(markers.inner_markup))):
            yield from tape.skip_space()
        if not (name := (yield from tape.take_while(_NAME, _MAX_LOOKAHEAD))):
            is_bracket = (yield from tape.peek()) in ("{", "[")
            return is_bracket and bool(_OBJECT_BEGUN.match((yield from tape.take_while(_LINE, _MAX_LOOKAHEAD))))
        if (yield from tape.peek()) in (("(", "{", ">", '"') if has_markup else ("(", "{")):
            return True
        yield from tape.accept(marker_set("\n"))
        if (yield from tape.next(markers.call_closers)):
            return markers.names_in_opener or name in self._tools.declared
        return bool((yield from tape.next(markers.inner_markup)))

    def _is_between_marks(self, marker: str) -> Reading[bool]:
        before = self._behind(1)
        if before != "`" and not is_quotation_mark(before):
            return False
        after = yield from self._character_after(marker)
        return after == "`" if before == "`" else is_quotation_mark(after)

    def _text_follows(self, marker: str) -> Reading[bool]:
        """Whether text follows on the marker's line, before any call. Other markers do not count as text."""
        tape, start = self._tape, self._tape.offset
        while marker and tape.offset - start < _MAX_LOOKAHEAD:
            tape.take(marker)
            yield from tape.take_while(_BLANKS)
            if (marker := (yield from tape.next(self._watched))) in self._markers.call_starts.texts:
                break
        follows = not marker and (yield from tape.peek()) not in ("", "\n")
        tape.rewind(start)
        return follows

    def _structure_follows(self, marker: str) -> Reading[bool]:
        tape, start = self._tape, self._tape.offset
        tape.take(marker)
        yield from tape.skip_space()
        tape.hit_end = False
        follows = (yield from tape.at_end_or(self._watched)) or tape.cut_off
        tape.rewind(start)
        return follows

    def _span_closes(self, end: int | None) -> Reading[bool]:
        """Whether an open code span closes within the paragraph.

        If the token limit cuts the paragraph off, a span that began on this line is taken to close.
        """
        tape, start, text = self._tape, self._tape.offset, self._scan()
        if end is not None:
            tape.pos += end - start
        line, limit, closes = text.line, tape.offset + _MAX_LOOKAHEAD, False
        while not closes and tape.offset < limit and (yield from tape.peek()) not in ("", "\n"):
            written = yield from tape.take_while(_UP_TO_A_BACKTICK, limit - tape.offset)
            closes = self._closes_a_span(written + (yield from tape.take_while(_BACKTICKS, _MAX_LOOKAHEAD)))
        while not closes:
            if not (yield from tape.accept(marker_set("\n"))) or tape.offset >= limit:
                closes = text.has_text and tape.finish == "length" and not (yield from tape.peek())
                break
            written = yield from tape.take_while(_LINE, limit - tape.offset)
            # Models also open a fence in mid-line, and close it as one.
            if not (line := line.followed_by(written)).continues:
                closes = line.fence in text.spans and written.strip().partition(" ")[0] == line.fence
                break
            closes = self._closes_a_span(written)
        tape.rewind(start)
        return closes

    def _closes_a_span(self, written: str) -> bool:
        return not self._scanner.spans.keys().isdisjoint(_SPAN_CLOSER.findall(written))

    def _comes_again(self, marker: str) -> Reading[bool]:
        """Whether a later closer of reasoning follows, other than one that is spelled out or enclosed in quotes."""
        tape, start = self._tape, self._tape.offset
        tape.take(marker)
        while (marker := (yield from tape.until(self._markers.reasoning_ends))) and (
            tape.is_spelled_out(marker) or (yield from self._is_between_marks(marker))
        ):
            tape.take(marker)
        tape.rewind(start)
        return bool(marker)
