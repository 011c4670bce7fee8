"""Reading a turn made of messages. A header routes its message, and no word of it is ever text."""

import re
from dataclasses import dataclass

from parsers.declaration import Format
from parsers.events import Event, Note
from parsers.header import header
from parsers.markers import markers
from parsers.reading.draft import Emit, IsLive
from parsers.reading.run import Doubt
from parsers.reading.tape import Reading, Tape
from parsers.reading.turn import TurnReader
from parsers.toolbox import Toolbox

_RECIPIENT = "to="
_WORD = re.compile(r"[^\s<{]*")
_LISTENERS = (None, "user", "assistant", "self")
_MOST_FIELDS = 12


@dataclass
class _Route:
    start: int
    channel: str | None = None
    recipient: str | None = None
    complete: bool = False
    """The header reached the marker that starts the body."""


class MessageReader(TurnReader):
    def __init__(self, tape: Tape, format: Format, toolbox: Toolbox, emit: Emit, is_live: IsLive) -> None:
        super().__init__(tape, format, toolbox, emit, is_live)
        assert format.messages
        self._layout = layout = format.messages
        self._start_tag = header(layout.start).tags[0]
        self._ends = markers(layout.end, *format.ends)
        tags = (layout.start, self._start_tag, layout.channel or "", layout.content_type or "")
        self._fields = markers(*tags, _RECIPIENT, layout.body)
        self._header_starts = {*tags, f" {_RECIPIENT}", f"\n{_RECIPIENT}"} - {"", layout.content_type}
        self._reasoning_word = re.split(r"[>=]", layout.reasoning)[-1]
        self.watched |= self._header_starts

    def read(self, prompt: str) -> Reading[None]:
        _, found, begun = prompt.rpartition(self._layout.start)
        if found and not self._ends.whole.search(begun):
            # The prompt may hold any part of the first header.
            opened = "".join(begun.partition(self._layout.body)[:2])
            self.tape.text, self.tape.base = opened + self.tape.text, -len(opened)
        yield from self._next_messages()
        yield from self.read_on()

    def structure(self, marker: str) -> Reading[bool]:
        tape, start = self.tape, self.tape.offset
        if marker == self._layout.end:
            if self.around.in_sentence() and (yield from self.around.words_follow(marker)):
                return False
            yield from self._next_messages()
            return True
        if marker not in self._header_starts:
            return (yield from super().structure(marker))
        # A header with no end of message before it.
        quoted, tape.starved = self.around.in_code(), False
        route = yield from self._header()
        if tape.starved and tape.finish == "length" and marker.strip() != _RECIPIENT:
            yield from tape.until(markers())
            return True
        tape.rewind(start)
        to_a_tool = route.recipient not in _LISTENERS
        if (quoted and not to_a_tool) or not route.complete or route.channel == "":
            self.around.mentions_markup |= marker.strip() != _RECIPIENT
            return False
        if to_a_tool and (quoted or self.channel is self.reasoning):
            found = yield from self.draft()
            self.around.mentions_markup = True
            return found
        yield from self._next_messages()
        return True

    def tentative_run(self, events: list[Event]) -> Reading[bool]:
        tape, start = self.tape, self.tape.offset
        if (yield from super().tentative_run(events)):
            return True
        yield from tape.accept(self._ends)
        route = yield from self._header()
        if not (route.complete and (name := self._tool(route))):
            tape.rewind(start)
            return False
        yield from self.run(Doubt.DRAFT, events.append).read_addressed(name, route.start)
        return True

    def _next_messages(self) -> Reading[None]:
        """Read headers, and messages to tools, until a message of text begins."""
        tape = self.tape
        if self.channel is self.reasoning:
            self.reasoning_end = tape.offset
        while True:
            self.content.pass_marker()
            self.channel, tape.starved = self.content, False
            before = tape.offset
            yield from tape.run()
            if (yield from tape.accept(self._ends)):
                continue
            tape.rewind(before)
            route = yield from self._header()
            if not route.complete and tape.starved and tape.finish == "length":
                yield from tape.until(markers())
                return
            if route.recipient in _LISTENERS or not (self.reads_calls or self._built_in(route)):
                thinking = self._reasoning_word in (route.channel, route.recipient)
                self.enter(self.reasoning if thinking else self.content, trim=not route.complete)
                return
            self.in_call = True
            if name := self._tool(route):
                yield from self.run(Doubt.NONE).read_addressed(name, route.start)
            else:
                yield from tape.until(self._ends)
                self.emit(Note("built_in_tool", dropped=True))
            self.in_call = False

    def _header(self) -> Reading[_Route]:
        """Fields come in any order, and may repeat. With no marker for it, the body begins at the first stranger."""
        tape, layout = self.tape, self._layout
        route = _Route(tape.offset)
        for _ in range(_MOST_FIELDS):
            before = tape.offset
            yield from tape.run()
            field = yield from tape.accept(self._fields)
            if field == layout.body:
                route.complete = True
                break
            if field == layout.start:
                route.start = tape.offset
                continue
            if field == layout.content_type:
                yield from tape.run()
            word = yield from tape.run(_WORD, 256)
            if field == _RECIPIENT:
                route.recipient = word or None
            elif field and field == layout.channel:
                route.channel = word
            elif not field and not (before > route.start and word and (yield from self._field_follows())):
                tape.rewind(before)
                break
        return route

    def _field_follows(self) -> Reading[bool]:
        yield from self.tape.run()
        return bool((yield from self.tape.next(self._fields)))

    def _built_in(self, route: _Route) -> bool:
        recipient = route.recipient or ""
        return not recipient.startswith(self._layout.namespace.rstrip(".")) and recipient not in self.toolbox.shapes

    def _tool(self, route: _Route) -> str | None:
        if route.recipient in _LISTENERS or self._built_in(route) or not self.reads_calls:
            return None
        assert route.recipient
        return route.recipient.removeprefix(self._layout.namespace) or route.recipient
