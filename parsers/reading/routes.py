"""Reading the header of a message, which says where the message goes. No word of it is ever text."""

import re
from dataclasses import dataclass

from parsers.declaration import Messages
from parsers.header import header
from parsers.markers import marker_set
from parsers.reading.tape import Reading, Tape

RECIPIENT = "to="
_WORD = re.compile(r"[^\s<{]*")
_LONGEST_WORD = 256
_MOST_FIELDS = 12


@dataclass
class Route:
    start: int
    channel: str | None = None
    recipient: str | None = None
    complete: bool = False
    """The header reached the marker that starts the body."""


class RouteReader:
    def __init__(self, tape: Tape, layout: Messages) -> None:
        self._tape, self._layout = tape, layout
        tags = {layout.start, header(layout.start).tags[0], layout.channel or ""} - {""}
        self.starts = tags | {f" {RECIPIENT}", f"\n{RECIPIENT}"}
        """What announces a header in running text."""
        self.fields = marker_set(*sorted(tags), layout.content_type or "", RECIPIENT, layout.body)
        self._text_words = [re.split(r"[>=]", route)[-1] for route in (layout.reasoning, layout.answer)]
        self._reasoning_word, self._answer_word = self._text_words
        self._role = header(layout.start).pieces[-1]
        routes = (layout.reasoning, layout.answer, *layout.calls)
        channels = re.findall(rf"{re.escape(layout.channel)}(\w+)", " ".join(routes)) if layout.channel else []
        self._unmarked = marker_set(self._role, *channels)
        """The words that still belong to a header when the marker before them is lost."""

    def read(self) -> Reading[Route]:
        """Fields come in any order, and may repeat. With no marker for it, the body begins at the first stranger."""
        tape, layout = self._tape, self._layout
        route = Route(tape.offset)
        for _ in range(_MOST_FIELDS):
            before = tape.offset
            yield from tape.run()
            field = yield from tape.accept(self.fields)
            if field == layout.body:
                yield from tape.accept(marker_set(layout.body))
                route.complete = True
                break
            if field == layout.start:
                route.start = tape.offset
            elif field:
                yield from self._read_field(field, route)
            elif not (yield from (self._read_unmarked if before == route.start else self._skip_stranger)(route)):
                tape.rewind(before)
                break
        return route

    def is_reasoning(self, route: Route) -> bool:
        return self._reasoning_word in (route.channel, route.recipient)

    def is_answer(self, route: Route) -> bool:
        return route.channel == self._answer_word

    def _read_field(self, field: str, route: Route) -> Reading[None]:
        tape, layout = self._tape, self._layout
        before = tape.offset
        yield from tape.run()
        # After a space, only a word that headers use is a channel or a role. Any other may begin a sentence.
        if field not in (layout.content_type, RECIPIENT) and not (yield from tape.next(self._unmarked)):
            tape.rewind(before)
        start = tape.offset
        word = yield from tape.run(_WORD, _LONGEST_WORD)
        if field == layout.channel:
            route.channel = next((known for known in self._text_words if word.startswith(known)), word)
            if route.channel != word and not (yield from self._header_goes_on()):
                # With no marker after it, the name of the channel has run into the text.
                tape.rewind(start + len(route.channel))
        elif field == RECIPIENT:
            route.recipient = word or None
        elif layout.namespace and word.startswith(layout.namespace):
            route.recipient = route.recipient or word

    def _header_goes_on(self) -> Reading[bool]:
        """Whether a field comes next, or one more word and then the body."""
        tape = self._tape
        if (yield from tape.next(self.fields)):
            return True
        yield from tape.run()
        yield from tape.run(_WORD, _LONGEST_WORD)
        return (yield from tape.next(self.fields)) == self._layout.body

    def _read_unmarked(self, route: Route) -> Reading[bool]:
        """At the very start, only the role or a channel can be the header's, and only if a field follows."""
        tape = self._tape
        word = yield from tape.accept(self._unmarked)
        yield from tape.run()
        is_header = bool(word and (yield from tape.next(self.fields)))
        if is_header and word != self._role:
            route.channel = word
        return is_header

    def _skip_stranger(self, route: Route) -> Reading[bool]:
        """A word with no marker, such as `json`, is the header's if a field or a tool's arguments follow it."""
        tape = self._tape
        if not (yield from tape.run(_WORD, _LONGEST_WORD)):
            return False
        yield from tape.run()
        return bool((yield from tape.next(self.fields)) or (route.recipient and (yield from tape.peek()) == "{"))
