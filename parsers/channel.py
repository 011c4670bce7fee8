"""Where text goes. Whitespace that only frames a marker is dropped; all other text is kept as written."""

import re
from collections.abc import Callable

from parsers.draft import Emit
from parsers.events import Event
from parsers.tape import Reading, Tape

_BACKTICKS = re.compile(r"```+|`|\n")
_JSON_QUOTES = re.compile(r'\\.|"')
_BEFORE_A_MENTION = frozenset(" \t`'\"“‘(*")
_AFTER_A_MENTION = frozenset(" \t`'\"”’).,;:!?*")
_QUOTE_PAIRS = {"`": "`", '"': '"', "'": "'", "“": "”", "‘": "’"}


class Channel:
    def __init__(self, kind: Callable[[str], Event], emit: Emit, tape: Tape) -> None:
        self._kind, self._emit, self._tape = kind, emit, tape
        self.started = False
        self.mentions_markup = False
        """An opener was kept as text, so the markers that go with it are text too."""
        self._flowing = False
        self._space: list[str] = []
        self._before_marker: str | None = None
        """The whitespace before the markers that were just passed, if no text has come since."""
        self._trims = False
        self._scanned = 0
        self._in_fence = self._in_span = self._is_json = False

    def write(self, text: str) -> None:
        if self._flowing and not text[-1].isspace():
            self._emit(self._kind(text))
            return
        body = text.rstrip()
        if not body:
            self._space.append(text)
            self._flowing = False
            return
        rest = text[len(body) :]
        if not self._flowing:
            body = self._resumed("".join(self._space) + body)
        self._emit(self._kind(body))
        self._space = [rest] if rest else []
        self._flowing = not rest

    def _resumed(self, text: str) -> str:
        if self.started:
            text = (self._before_marker or "") + text
        elif self._trims:
            # The first line keeps its indentation.
            space = text[: -len(text.lstrip())]
            text = text[space.rfind("\n") + 1 :] if "\n" in space else text.lstrip()
        self._is_json |= not self.started and text.lstrip()[0] in "{["
        self.started, self._before_marker = True, None
        return text

    def pass_marker(self, trim: bool = True) -> None:
        """Structure was just read, in this channel or on the way to it."""
        if self._before_marker is None:
            self._before_marker = "".join(self._space)
        self._space, self._flowing, self._trims = [], False, trim
        self._scanned = self._tape.offset

    def reopen(self, trim: bool = True) -> None:
        """A new span of this channel begins. It does not run into the last one."""
        self.pass_marker(trim)
        self._before_marker = self._before_marker or "\n"
        self.mentions_markup = self._in_fence = self._in_span = False

    def flush(self) -> None:
        if self._space and self._before_marker is None:
            self._emit(self._kind("".join(self._space)))

    def in_code(self) -> bool:
        """Whether the tape stands inside a Markdown code span or fence, or a string of a JSON answer."""
        text = self._tape.since(self._scanned)
        if self._is_json:
            self._in_span ^= _JSON_QUOTES.findall(text).count('"') % 2 == 1
        for ticks in () if self._is_json else _BACKTICKS.findall(text):
            self._in_fence ^= len(ticks) > 1
            self._in_span = ticks == "`" and not (self._in_span or self._in_fence)
        self._scanned = self._tape.offset
        return self._in_fence or self._in_span

    def in_sentence(self) -> bool:
        """Whether what comes next continues a line of words."""
        line = self._tape.behind(80).rpartition("\n")[2]
        unfinished = line.rstrip()[-1:] not in ("", ".", "!", "?")
        return self.started and self._before_marker is None and unfinished and line[-1] in _BEFORE_A_MENTION

    def sentence_goes_on(self, marker: str) -> Reading[bool]:
        return (yield from self._after(marker)) in _AFTER_A_MENTION

    def is_followed(self, marker: str) -> Reading[bool]:
        return bool((yield from self._after(marker)))

    def in_quotes(self, marker: str) -> Reading[bool]:
        before = self._tape.behind(2).rjust(2)
        opened = before[1] in _QUOTE_PAIRS and before[0] in " \n("
        return opened and (yield from self._after(marker)) == _QUOTE_PAIRS[before[1]]

    def _after(self, marker: str) -> Reading[str]:
        start = self._tape.offset
        self._tape.take(marker)
        character = yield from self._tape.peek()
        self._tape.rewind(start)
        return character
