"""Reading a turn made of messages. Each goes where its header says: to reasoning, to content or to a tool."""

from parsers.events import Event, Note
from parsers.markers import marker_set
from parsers.reading.context import Context
from parsers.reading.mentions import Place
from parsers.reading.routes import RECIPIENT, Route, RouteReader
from parsers.reading.run import CallRun, Doubt
from parsers.reading.tape import Reading
from parsers.reading.turn import TurnReader

_LISTENERS = (None, "user", "assistant", "self", "commentary")


class MessageReader(TurnReader):
    def __init__(self, context: Context) -> None:
        assert context.format.messages
        self._layout = context.format.messages
        self._routes = RouteReader(context.tape, self._layout)
        self._ends = marker_set(self._layout.end, *context.format.ends)
        super().__init__(context, self._routes.starts)

    def begin(self, prompt: str) -> Reading[None]:
        _, found, begun = prompt.rpartition(self._layout.start)
        if found and not self._ends.whole.search(begun):
            # The prompt may hold any part of the first header.
            self.tape.prepend("".join(begun.partition(self._layout.body)[:2]))
        return self._next_messages()

    def structure(self, marker: str) -> Reading[bool]:
        if marker == self._layout.end:
            return self._end_of_message(marker)
        if marker in self._routes.starts:
            return self._header_in_text(marker)
        return super().structure(marker)

    def tentative_run(self, events: list[Event]) -> Reading[bool]:
        tape, start = self.tape, self.tape.offset
        if (yield from super().tentative_run(events)):
            return True
        yield from tape.accept(self._ends)
        route = yield from self._routes.read()
        if not (route.complete and (name := self._tool(route))):
            tape.rewind(start)
            return False
        yield from CallRun(self.context, events.append, Doubt.DRAFT).read_addressed(name, route.start)
        return True

    def _end_of_message(self, marker: str) -> Reading[bool]:
        """A header or the end of the turn after it shows that it is real, even where code was left open."""
        tape, start, mentions = self.tape, self.tape.offset, self.mentions
        if (yield from mentions.is_enclosed(marker)):
            return False
        place, in_answer = (yield from mentions.place(with_spans=False)), self.channel is self.content
        is_own_token = bool(tape.atoms) and not tape.spelled(marker)
        is_quoted = place.is_quoted or mentions.may_be_in_a_span
        if is_quoted or (yield from (mentions.is_mentioned if in_answer else mentions.is_set_off)(marker)):
            tape.take(marker)
            yield from tape.run()
            is_last, tape.starved = not (yield from tape.peek()), False
            has_field = bool((yield from tape.next(self._routes.fields)))
            route = yield from self._routes.read()
            is_real = is_last or route.complete or tape.cut_off or (has_field and not is_quoted)
            tape.rewind(start)
            if not is_real or (is_quoted and tape.spelled(marker)):
                return False
            may_be_a_draft = is_quoted and self._tool(route) and not is_own_token
            # Where the quoting is less than plain, what is no sound call is a damaged one.
            if may_be_a_draft and ((is_draft := (yield from self.draft())) or (in_answer and place is Place.CODE)):
                return is_draft
        yield from self._next_messages()
        return True

    def _header_in_text(self, marker: str) -> Reading[bool]:
        """A header with no end of message before it."""
        tape, start, is_tag = self.tape, self.tape.offset, marker.strip() != RECIPIENT
        tape.starved = False
        route = yield from self._routes.read()
        if is_tag and tape.cut_off:
            yield from tape.skip_rest()
            return True
        tape.rewind(start)
        if not route.complete or route.channel == "":
            self.mentions.has_mention |= is_tag
            return False
        to_a_tool, place = not self._is_text(route), (yield from self.place_of_call())
        if tape.offset > start:
            return True
        is_quoted = place.is_quoted or (tape.spelled(marker) and not self.mentions.starts_a_line())
        # A whole header ends reasoning as a closer would. Part of one may well be a draft's.
        is_whole = route.start > start and not (yield from self.mentions.is_set_off(marker))
        in_reasoning = self.channel is self.reasoning and not is_whole
        may_be_a_draft = to_a_tool and (is_quoted or in_reasoning or self.addresses_the_user)
        if not (may_be_a_draft or is_quoted):
            yield from self._next_messages()
            return True
        found = may_be_a_draft and (yield from self.draft(may_stand=place is not Place.QUOTATION))
        self.mentions.has_mention |= is_tag
        return found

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
            route = yield from self._routes.read()
            if not route.complete and tape.cut_off:
                yield from tape.skip_rest()
                return
            if self._is_text(route) or not (self.reads_calls or self._is_built_in(route)):
                channel = self.reasoning if self._routes.is_reasoning(route) else self.content
                self.enter(channel, trim=not route.complete)
                self.addresses_the_user = route.recipient == "user" or self._routes.is_answer(route)
                return
            yield from self._message_to_a_tool(route)

    def _message_to_a_tool(self, route: Route) -> Reading[None]:
        self.in_call = True
        if name := self._tool(route):
            yield from CallRun(self.context, self.report, Doubt.NONE).read_addressed(name, route.start)
        else:
            yield from self.tape.until(self._ends)
            self.emit(Note("built_in_tool", dropped=True))
        self.in_call = False

    def _is_text(self, route: Route) -> bool:
        return route.recipient in _LISTENERS or (self._routes.is_answer(route) and self._is_built_in(route))

    def _is_built_in(self, route: Route) -> bool:
        recipient, toolbox = route.recipient or "", self.toolbox
        in_namespace = recipient.startswith(self._layout.namespace.rstrip("."))
        return not in_namespace and toolbox.identify(recipient) not in toolbox.shapes

    def _tool(self, route: Route) -> str | None:
        """The name of the request's tool that a message is for."""
        if self._is_text(route) or self._is_built_in(route) or not self.reads_calls:
            return None
        assert route.recipient
        return route.recipient.removeprefix(self._layout.namespace) or route.recipient
