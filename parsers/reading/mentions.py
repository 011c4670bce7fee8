"""The one rule for whether a marker is used, or only mentioned. It looks at no word, so it holds in any language.

- In code, a quotation or a table cell, a marker is text.
- With text on both sides of it on its line, or spelled in ordinary tokens, a marker is doubtful. A doubtful opener is
  nothing until a call's body has begun.
- A closer of reasoning acts at once, unless it is quoted or set off like a word. Then it acts only if it is the last.
"""

import re
from enum import Enum, auto
from unicodedata import category

from parsers.markers import Markers, markers
from parsers.reading.context import Context
from parsers.reading.markdown import Leaf, Scanner, is_quotation_mark
from parsers.reading.tape import Reading

_FARTHEST_LOOK = 2000
_BLANKS = re.compile(r"[^\S\n]*")
_LINE = re.compile(r"[^\n]*")
_SPAN_CLOSER = re.compile(r"`+|</(?:code|pre)")
_AFTER_A_NAME = re.compile(r"[^\w.:-]")
_MEMBER_FOLLOWS = ("[", ",", '":')
"""What comes before a member of a JSON list or object."""


class Place(Enum):
    PROSE = auto()
    EDGE = auto()
    """Right after a block quote or a table's row, with no blank line to say that it is over."""
    CODE = auto()
    """In a fence, which may never close, or after an indent."""
    QUOTATION = auto()
    """Also a table's cell, and a code span."""


class Mentions:
    """Judges the markers in one stretch of text between two pieces of structure. Each comes next on the tape."""

    def __init__(self, context: Context, watched: Markers) -> None:
        self._tape, self._words, self._toolbox, self._watched = context.tape, context.words, context.toolbox, watched
        self._start = self._scanned = self._tape.offset
        self._scanner = Scanner()
        self.has_mention = False
        """An opener has stayed text, so the markers that go with it do too."""

    @property
    def may_be_in_a_span(self) -> bool:
        return bool(self._text().spans)

    def pass_draft(self) -> None:
        """A call was kept as text. Its own quotes and backticks open and close nothing around it."""
        self._scanner.read("x")
        self._scanned, self.has_mention = self._tape.offset, True

    def place(self, end: int | None = None, with_spans: bool = True) -> Reading[Place]:
        """A code span counts only if it closes after `end`, since a call's own backticks close nothing."""
        text = self._text()
        line, is_row = text.line, text.line.leaf is Leaf.TABLE or text.line.text.startswith("|")
        if line.in_block_quote and not line.is_lazy:
            return Place.QUOTATION
        if line.leaf in (Leaf.FENCE, Leaf.INDENTED_CODE):
            return Place.CODE
        # Elsewhere a straight apostrophe is only that.
        if text.quotations or self._behind(2).strip() == "'":
            return Place.QUOTATION
        if with_spans and text.spans and (yield from self._span_closes(end)):
            return Place.QUOTATION
        if is_row and text.has_text and self._behind(1) != "|":
            return Place.QUOTATION
        return Place.EDGE if is_row or line.in_block_quote else Place.PROSE

    def starts_a_line(self) -> bool:
        """And is no member of a JSON value that is spread over lines."""
        return not (self._text().has_text or self._behind(80).rstrip().endswith(_MEMBER_FOLLOWS))

    def is_alone(self, marker: str) -> Reading[bool]:
        """Whether nothing about the marker is doubtful."""
        return not (self._text().has_text or self._tape.spelled(marker) or (yield from self._text_follows(marker)))

    def body_has_begun(self, opener: str) -> Reading[bool]:
        """For an opener that no sound call follows: whether the model set out to write one all the same."""
        tape, words, start = self._tape, self._words, self._tape.offset
        has_text_before = self._text().has_text
        tape.take(opener)
        gap, line = (yield from tape.run()), (yield from tape.run(_LINE, _FARTHEST_LOOK)).rstrip()
        tape.rewind(start)
        is_closed = line.endswith(tuple(words.call_closers.texts | words.wrapper_closers.texts))
        names_a_tool = (self._toolbox.identify(_AFTER_A_NAME.split(line, 1)[0]) or "") in self._toolbox.shapes
        if opener in words.wrappers.texts and line in words.wrapper_closers.texts:
            return True
        if has_text_before and "\n" not in gap:
            return is_closed and (names_a_tool or "{" in line)
        has_opener = opener in words.wrappers.texts and any(each in line for each in words.call_openers)
        return names_a_tool or has_opener or line.startswith(("{", "[{")) or (is_closed and not gap)

    def is_mentioned(self, marker: str, is_expected: bool = False) -> Reading[bool]:
        """For a marker that starts no call and ends no reasoning. An expected one frames the answer or the turn."""
        if is_expected and not (yield from self.is_enclosed(marker)) and (yield from self._structure_follows(marker)):
            return False
        if (self.has_mention or self._text().after_fence) and not is_expected:
            return True
        if (yield from self.place()) in (Place.CODE, Place.QUOTATION):
            return True
        return self._text().has_text and (yield from self._text_follows(marker))

    def opener_is_mentioned(self, marker: str, answer_has_begun: bool) -> Reading[bool]:
        """Reasoning that opens wrongly would swallow the answer, so one side that reads as a sentence is enough."""
        if not answer_has_begun:
            return False
        is_in_a_sentence = self._text().has_text and self._behind(1) == " "
        return is_in_a_sentence or (yield from self._after(marker)) == " " or (yield from self.is_mentioned(marker))

    def closer_is_mentioned(self, marker: str) -> Reading[bool]:
        # At the start of a line only a fence can quote it, and most reasoning has none to look for.
        if self._behind(1) == "\n" and not self._scanner.may_end_in_a_fence(self._tape.since(self._scanned)):
            return False
        if (yield from self.is_enclosed(marker)):
            return True
        # To look for the end of a span that began on another line would hold back the answer for a stray backtick.
        is_quoted = (yield from self.place(with_spans=self._text().has_text)) in (Place.CODE, Place.QUOTATION)
        return (is_quoted or (yield from self.is_set_off(marker))) and (yield from self._comes_again(marker))

    def is_set_off(self, marker: str) -> Reading[bool]:
        """As a word is, by spaces or by the same sign on both sides, or as the pair of an opener on its line."""
        if not self._text().has_text:
            return False
        before, line = self._behind(1), self._behind(80).rpartition("\n")[2]
        if any(opener in line for opener in self._words.reasoning_openers):
            return True
        after = "" if before.isalnum() else (yield from self._after(marker))
        return bool(after) and (before == after or (before.isspace() and category(after)[0] in "ZP"))

    def is_enclosed(self, marker: str) -> Reading[bool]:
        """Whether the marker is all that a code span or a quotation holds."""
        text = self._text()
        return bool(text.spans or text.quotations) and (yield from self._is_between_marks(marker))

    def _text(self) -> Scanner:
        if (offset := self._tape.offset) > self._scanned:
            self._scanner.read(self._tape.since(self._scanned))
            self._scanned = offset
        return self._scanner

    def _behind(self, count: int) -> str:
        return self._tape.since(max(self._tape.offset - count, self._start))

    def _after(self, marker: str) -> Reading[str]:
        return self._tape.peek(len(marker))

    def _is_between_marks(self, marker: str) -> Reading[bool]:
        before = self._behind(1)
        if before != "`" and not is_quotation_mark(before):
            return False
        after = yield from self._after(marker)
        return after == "`" if before == "`" else is_quotation_mark(after)

    def _text_follows(self, marker: str) -> Reading[bool]:
        """On the marker's line, before any call. Other markers are not text."""
        tape, start = self._tape, self._tape.offset
        while marker and tape.offset - start < _FARTHEST_LOOK:
            tape.take(marker)
            yield from tape.run(_BLANKS)
            if (marker := (yield from tape.next(self._watched))) in self._words.call_starts.texts:
                break
        follows = not marker and (yield from tape.peek()) not in ("", "\n")
        tape.rewind(start)
        return follows

    def _structure_follows(self, marker: str) -> Reading[bool]:
        tape, start = self._tape, self._tape.offset
        tape.take(marker)
        yield from tape.run()
        tape.starved = False
        follows = (yield from tape.at_end_or(self._watched)) or tape.cut_off
        tape.rewind(start)
        return follows

    def _span_closes(self, end: int | None) -> Reading[bool]:
        """Within the paragraph. If the limit cuts that off, a span that began on this line may have been about to."""
        tape, start, text = self._tape, self._tape.offset, self._text()
        tape.pos += 0 if end is None else end - start
        line, limit, closes = text.line, tape.offset + _FARTHEST_LOOK, False
        written = yield from tape.run(_LINE, _FARTHEST_LOOK)
        while not (closes := not text.spans.keys().isdisjoint(_SPAN_CLOSER.findall(written))):
            if not (yield from tape.accept(markers("\n"))) or tape.offset >= limit:
                closes = text.has_text and tape.finish == "length" and not (yield from tape.peek())
                break
            written = yield from tape.run(_LINE, limit - tape.offset)
            # Models also open a fence in mid-line, and close it as one.
            if not (line := line.followed_by(written)).continues:
                closes = line.fence in text.spans and written.strip().partition(" ")[0] == line.fence
                break
        tape.rewind(start)
        return closes

    def _comes_again(self, marker: str) -> Reading[bool]:
        tape, start = self._tape, self._tape.offset
        tape.take(marker)
        while (marker := (yield from tape.until(self._words.reasoning_ends))) and (
            tape.spelled(marker) or (yield from self._is_between_marks(marker))
        ):
            tape.take(marker)
        tape.rewind(start)
        return bool(marker)
