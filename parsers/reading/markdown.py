"""Where in a Markdown text we are: in code, a block quote, a table or a quotation, or in none of them.

Blocks and code spans follow CommonMark, and tables follow GitHub. Work is linear in the text.
"""

import re
from enum import Enum, auto
from typing import NamedTuple
from unicodedata import category, east_asian_width

_BLOCK_QUOTE = 0
"""Stands for a block quote in `MarkdownLine.containers`. Any other number there is a list item's indentation."""
_MAX_NESTING = 32

_SPACES = re.compile(" *")
_LIST_MARKER = re.compile(r"(?:[-+*]|(\d{1,9})[.)])( +|$)")
_FENCE = re.compile(r"`{3,}(?=[^`]*$)|~{3,}")
_RULE = re.compile(r"([-*_])(?: *\1){2,} *$")
_UNDERLINE = re.compile(r"(?:=+|-+) *$")
_HEADING = re.compile(r"#{1,6}(?: |$)")
_TABLE_RULE = re.compile(r"(?=.*\|)[|:]* *:?-[-|: ]*$")
_OUTLASTS_A_PARAGRAPH = re.compile("```|~~~")
_FRESH_START = re.compile(r".*\n\r?\n(?=\S)", re.DOTALL)

_QUOTE_FAMILIES = ('"', "＂", "“”„‟⹂", "‘’‚‛", "«»", "‹›", "「」", "『』", "〝〞〟", "﹁﹂", "﹃﹄", "｢｣")
"""Unicode's Quotation_Mark, without apostrophes. Languages turn marks either way, so any closes any of its family."""
_FAMILY_OF = {mark: family for family in _QUOTE_FAMILIES for mark in family}
_INLINE_SIGNS = re.compile(rf"\\?`+|\\\\|</?(?:code|pre)\b|[{''.join(_QUOTE_FAMILIES)}]")


class LeafBlock(Enum):
    """The kind of block that a line belongs to, in CommonMark's terms."""

    NOTHING = auto()
    PARAGRAPH = auto()
    EMPTY_ITEM = auto()
    HEADING = auto()
    TABLE = auto()
    FENCE = auto()
    INDENTED_CODE = auto()


class MarkdownLine(NamedTuple):
    """A line's place among the blocks."""

    containers: tuple[int, ...] = ()
    """The block quotes and list items that the line is in, outermost first."""
    leaf: LeafBlock = LeafBlock.NOTHING
    text: str = ""
    """The line without its containers' own marks."""
    fence: str = ""
    """The backticks or tildes that opened the fence which the line is in."""
    continues: bool = False
    """Whether the line goes on with the paragraph of the line before."""
    is_lazy: bool = False
    """Whether it does so without the `>` of a block quote that the paragraph is in."""
    cuts_a_fence: bool = False
    """Whether the line ends an open fence, by lacking the indent of the list item that the fence was in."""

    @property
    def in_block_quote(self) -> bool:
        return _BLOCK_QUOTE in self.containers

    def followed_by(self, line: str) -> "MarkdownLine":
        """The place of the line that comes after this one."""
        if not (self.containers or self.fence or self.leaf is LeafBlock.TABLE):
            # Nearly every line is blank, or begins with a word.
            if not line:
                return _NO_LINE
            if line[0].isalpha():
                return MarkdownLine((), LeafBlock.PARAGRAPH, line, "", self.leaf is LeafBlock.PARAGRAPH)
        line = line.removesuffix("\r").expandtabs(4)
        matched, at = self._continued_containers(line)
        containers, is_inside = self.containers[:matched], matched == len(self.containers)
        if self.fence and is_inside:
            is_closer = _indent(line, at) < 4 and (rest := line[at:].strip(" ")).startswith(self.fence)
            return MarkdownLine(containers) if is_closer and not rest.strip(self.fence) else self
        in_paragraph = self.leaf is LeafBlock.PARAGRAPH
        opened, at = _opened_containers(line, at, interrupts=in_paragraph and is_inside)
        containers, indent, text = containers + opened, _indent(line, at), line[at:].strip(" ")
        may_continue = in_paragraph and not opened
        if indent < 4 and (fence := _FENCE.match(text)):
            return MarkdownLine(containers, LeafBlock.FENCE, fence=fence[0])
        if not text and opened and opened[-1] != _BLOCK_QUOTE:
            return MarkdownLine(containers, LeafBlock.EMPTY_ITEM)
        if not text or (indent < 4 and (_RULE.match(text) or (may_continue and is_inside and _UNDERLINE.match(text)))):
            return MarkdownLine(containers)
        if indent < 4 and _HEADING.match(text):
            return MarkdownLine(containers, LeafBlock.HEADING, text)
        if indent >= 4 and not may_continue:
            return MarkdownLine(containers, LeafBlock.INDENTED_CODE)
        if (
            is_inside
            and not opened
            and (self.leaf is LeafBlock.TABLE or ("|" in self.text and _TABLE_RULE.match(text)))
        ):
            return MarkdownLine(containers, LeafBlock.TABLE, text)
        if may_continue:
            return MarkdownLine(
                self.containers, LeafBlock.PARAGRAPH, text, continues=True, is_lazy=_BLOCK_QUOTE not in containers
            )
        return MarkdownLine(
            containers, LeafBlock.PARAGRAPH, text, cuts_a_fence=bool(self.fence) and not self.in_block_quote
        )

    def _continued_containers(self, line: str) -> tuple[int, int]:
        """How many of the containers the line is still in, and where their marks end."""
        at = 0
        for count, width in enumerate(self.containers):
            first = at + _indent(line, at)
            if width == _BLOCK_QUOTE and first - at < 4 and line.startswith(">", first):
                at = first + 1 + line.startswith(" ", first + 1)
            elif first == len(line) and self.leaf is LeafBlock.EMPTY_ITEM and count == len(self.containers) - 1:
                return count, at  # An item cannot begin with two blank lines.
            elif width != _BLOCK_QUOTE and (first - at >= width or first == len(line)):
                at = min(at + width, first)
            else:
                return count, at
        return len(self.containers), at


_NO_LINE = MarkdownLine()


def _opened_containers(line: str, at: int, interrupts: bool) -> tuple[tuple[int, ...], int]:
    """The containers that open at `at`, and where their marks end. `interrupts` says that a paragraph is open."""
    opened: list[int] = []
    while len(opened) < _MAX_NESTING and (indent := _indent(line, at)) < 4:
        first = at + indent
        if line.startswith(">", first):
            opened.append(_BLOCK_QUOTE)
            at = first + 1 + line.startswith(" ", first + 1)
        elif (item := _LIST_MARKER.match(line, first)) and not _RULE.match(line, first):
            is_empty = item.end() == len(line)
            if interrupts and not opened and (is_empty or int(item[1] or 1) != 1):
                break
            # After five spaces, the item begins with indented code.
            end = item.start(2) + 1 if is_empty or len(item[2]) > 4 else item.end()
            opened.append(end - at)
            at = min(end, len(line))
        else:
            break
    return tuple(opened), at


def _indent(line: str, at: int) -> int:
    return _SPACES.match(line, at).end() - at  # type: ignore[union-attr]  # It always matches.


class MarkdownScanner:
    """Follows a text in pieces, each of which ends where a marker begins, and knows that marker's place."""

    def __init__(self) -> None:
        self.line = self._previous = _NO_LINE
        self.has_text = False
        """Whether the line has more than whitespace so far."""
        self.after_fence = False
        """Whether the line so far closes a fence."""
        self.quotations = ""
        """The quotation marks that are open on the line."""
        self.spans: dict[str, str] = {}
        """The signs that would close a code span here, each with the quotations that were open before it."""
        self._pieces: list[str] = []

    def read(self, text: str) -> None:
        lines = (self._from_fresh_start(text) if "\n" in text else text).split("\n")
        for line in lines[:-1]:
            begun, self._pieces = self._pieces, []
            self._previous = self._previous.followed_by("".join(begun) + line)
            if not begun:
                self._begin(self._previous)
            if self.spans or "`" in line or "<" in line:
                self._read_inline(line)
            self.has_text = False
        last = lines[-1]
        if not self._pieces:
            # The marker counts as text on its line, here as an "x". But models write one right after a fence's closer,
            # and that fence still closes.
            previous = self._previous
            self.after_fence = bool(
                previous.fence and last.strip() and previous.followed_by(last).leaf is LeafBlock.NOTHING
            )
            self._begin(previous.followed_by(last if self.after_fence else last + "x"))
        self._pieces.append(last)
        self._read_inline(last)
        self.has_text |= bool(last.strip())

    def read_call(self) -> None:
        """Count a call as one word, whatever it holds."""
        self.read("x")
        self.has_text = False

    def may_end_in_a_fence(self, unread: str) -> bool:
        """A quick test that spares reading `unread`: False means that no fence is open after it."""
        text = "".join(self._pieces[:1]) + unread
        return bool(self._previous.fence) or "```" in text or "~~~" in text

    def _from_fresh_start(self, text: str) -> str:
        """Skip to the last unindented line after a blank one. Of all that came before, only a fence outlasts it."""
        if self._previous.fence or self.line.fence:
            return text
        sign = _OUTLASTS_A_PARAGRAPH.search(text)
        if skipped := _FRESH_START.match(text, 0, sign.start() + 1 if sign else len(text)):
            self._previous, self._pieces, self.has_text = _NO_LINE, [], False
            return text[skipped.end() :]
        return text

    def _begin(self, line: MarkdownLine) -> None:
        self.line, self.quotations = line, ""
        if self.spans:
            self.spans = dict.fromkeys(self.spans if line.continues else (), self.quotations)

    def _read_inline(self, text: str) -> None:
        if self.line.leaf in (LeafBlock.FENCE, LeafBlock.INDENTED_CODE, LeafBlock.NOTHING):
            return
        for match in _INLINE_SIGNS.finditer(text):
            sign = match[0]
            if sign in _FAMILY_OF:
                self._pass_mark(
                    sign, text[max(match.start() - 1, 0) : match.start()], text[match.end() : match.end() + 1]
                )
            elif (closer := sign.lstrip("\\")) in self.spans:
                self._close_span(closer)
            elif sign[-1] == "`" and (opener := sign.removeprefix("\\`")):
                self.spans.setdefault(opener, self.quotations)
            elif sign[0] == "<" and sign[1] != "/":
                self.spans.setdefault(f"</{sign[1:]}", self.quotations)

    def _close_span(self, closer: str) -> None:
        """Close a code span. Whatever was opened inside it was only code, and is forgotten."""
        sign = None
        while sign != closer:
            sign, self.quotations = self.spans.popitem()

    def _pass_mark(self, mark: str, before: str, after: str) -> None:
        """Open or close a quotation. Unicode's categories Pi and Ps are the marks that usually open one."""
        family, kind = _FAMILY_OF[mark], category(mark)
        opener = next((each for each in reversed(self.quotations) if each in family), None)
        if (mark == "’" and (after.isalnum() or not opener)) or (mark == "‘" and after.isdigit()):
            return  # An apostrophe.
        if opener and not (opener == mark and kind in ("Pi", "Ps")):
            self.quotations = "".join(self.quotations.rsplit(opener, 1))
        elif (kind in ("Pi", "Ps") or _could_open(before, after)) and len(self.quotations) < _MAX_NESTING:
            self.quotations += mark


def _could_open(before: str, after: str) -> bool:
    """Whether a mark between these characters can open a quotation, and is not for inches or the end of an older one.

    Only wide scripts put no space before an opening mark.
    """
    if not before.strip() or before in ":([{=":
        return True
    return not (after.isspace() or (before.isalnum() and east_asian_width(before) != "W") or before in ".!?")


def is_quotation_mark(character: str) -> bool:
    return character in _FAMILY_OF
