"""Reading a turn made of messages. Each goes where its header says: to reasoning, to content or to a tool."""

from parsers.events import Event, Note
from parsers.markers import marker_set
from parsers.reading.header_reader import RECIPIENT, HeaderReader, MessageHeader
from parsers.reading.mentions import MarkerPlace
from parsers.reading.section_reader import Certainty, SectionReader
from parsers.reading.tape import ReaderContext, Reading
from parsers.reading.turn_reader import TurnReader

_TEXT_RECIPIENTS = (None, "user", "assistant", "self", "commentary")
"""A message to one of these, or to nobody, is text and not a call."""


class MessageReader(TurnReader):
    """Reads a turn whose format has `messages`, such as Harmony's."""

    def __init__(self, context: ReaderContext) -> None:
        assert context.format.messages
        self._layout = context.format.messages
        self._headers = HeaderReader(context.tape, self._layout)
        self._ends = marker_set(self._layout.end, *context.format.ends)
        super().__init__(context, self._headers.starts)

    def begin(self, prompt: str) -> Reading[None]:
        _, found, begun = prompt.rpartition(self._layout.start)
        if found and not self._ends.whole.search(begun):
            # The prompt may hold any part of the first header.
            self.tape.prepend("".join(begun.partition(self._layout.body)[:2]))
        return self._next_messages()

    def read_structure(self, marker: str) -> Reading[bool]:
        if marker == self._layout.end:
            return self._end_of_message(marker)
        if marker in self._headers.starts:
            return self._header_in_text(marker)
        return super().read_structure(marker)

    def read_draft_section(self, events: list[Event]) -> Reading[bool]:
        tape, start = self.tape, self.tape.offset
        if (yield from super().read_draft_section(events)):
            return True
        yield from tape.accept(self._ends)
        header = yield from self._headers.read()
        if not (header.complete and (name := self._tool_name(header))):
            tape.rewind(start)
            return False
        yield from SectionReader(self.context, events.append, Certainty.DRAFT).read_addressed(name, header.start)
        return True

    def _end_of_message(self, marker: str) -> Reading[bool]:
        """Judge a message's end marker. A header or the turn's end after it shows it is real, even in open code."""
        tape, start, mentions = self.tape, self.tape.offset, self.mentions
        if (yield from mentions.is_enclosed(marker)):
            return False
        place = yield from mentions.place(with_spans=False)
        in_answer = self.destination is self.content
        is_own_token = bool(tape.marker_tokens) and not tape.is_spelled_out(marker)
        is_quoted = place.is_quoted or mentions.may_be_in_a_span
        if is_quoted or (yield from (mentions.is_mentioned if in_answer else mentions.is_set_off)(marker)):
            tape.take(marker)
            yield from tape.skip_space()
            is_last = not (yield from tape.peek())
            tape.hit_end = False
            has_field = bool((yield from tape.next(self._headers.fields)))
            header = yield from self._headers.read()
            is_real = is_last or header.complete or tape.cut_off or (has_field and not is_quoted)
            tape.rewind(start)
            if not is_real or (is_quoted and tape.is_spelled_out(marker)):
                return False
            if is_quoted and self._tool_name(header) and not is_own_token:
                if (yield from self.read_draft()):
                    return True
                # No valid call follows. In the answer's code that is text, and anywhere else it is a damaged call.
                if in_answer and place is MarkerPlace.CODE:
                    return False
        yield from self._next_messages()
        return True

    def _header_in_text(self, marker: str) -> Reading[bool]:
        """Judge a header that comes with no end of message before it."""
        tape, start, is_tag = self.tape, self.tape.offset, marker.strip() != RECIPIENT
        tape.hit_end = False
        header = yield from self._headers.read()
        if is_tag and tape.cut_off:
            yield from tape.skip_rest()
            return True
        tape.rewind(start)
        # A header with no body, or a channel with no name, is only a mention.
        if not header.complete or header.channel == "":
            self.mentions.has_mention |= is_tag
            return False
        to_a_tool = not self._is_text(header)
        place = yield from self.place_of_call()
        if tape.offset > start:
            return True
        is_quoted = place.is_quoted or (tape.is_spelled_out(marker) and not self.mentions.starts_a_line())
        # A header that begins with its start marker ends reasoning, as a closer would. A partial one may be a draft
        # call's.
        is_whole = header.start > start and not (yield from self.mentions.is_set_off(marker))
        in_reasoning = self.destination is self.reasoning and not is_whole
        may_be_a_draft = to_a_tool and (is_quoted or in_reasoning or self.addresses_the_user)
        if not (may_be_a_draft or is_quoted):
            yield from self._next_messages()
            return True
        found = may_be_a_draft and (yield from self.read_draft(may_stand=place is not MarkerPlace.QUOTATION))
        self.mentions.has_mention |= is_tag
        return found

    def _next_messages(self) -> Reading[None]:
        """Read headers, and messages to tools, until a message of text begins."""
        tape = self.tape
        if self.destination is self.reasoning:
            self.reasoning_end = tape.offset
        while True:
            self.content.pass_marker()
            self.destination = self.content
            tape.hit_end = False
            before = tape.offset
            yield from tape.skip_space()
            if (yield from tape.accept(self._ends)):
                continue
            tape.rewind(before)
            header = yield from self._headers.read()
            if not header.complete and tape.cut_off:
                yield from tape.skip_rest()
                return
            if self._is_text(header) or not (self.reads_calls or self._is_built_in(header)):
                destination = self.reasoning if self._headers.is_reasoning(header) else self.content
                self.enter(destination, trim=not header.complete)
                self.addresses_the_user = header.recipient == "user" or self._headers.is_answer(header)
                return
            yield from self._message_to_a_tool(header)

    def _message_to_a_tool(self, header: MessageHeader) -> Reading[None]:
        self.in_call = True
        if name := self._tool_name(header):
            yield from SectionReader(self.context, self.report, Certainty.CERTAIN).read_addressed(name, header.start)
        else:
            yield from self.tape.until(self._ends)
            self.emit(Note("built_in_tool", dropped=True))
        self.in_call = False

    def _is_text(self, header: MessageHeader) -> bool:
        return header.recipient in _TEXT_RECIPIENTS or (self._headers.is_answer(header) and self._is_built_in(header))

    def _is_built_in(self, header: MessageHeader) -> bool:
        recipient, tools = header.recipient or "", self.tools
        in_namespace = recipient.startswith(self._layout.namespace.rstrip("."))
        return not in_namespace and tools.identify(recipient) not in tools.declared

    def _tool_name(self, header: MessageHeader) -> str | None:
        """The name of the request's tool that a message is for, or None if the message is no call."""
        if self._is_text(header) or self._is_built_in(header) or not self.reads_calls:
            return None
        assert header.recipient
        return header.recipient.removeprefix(self._layout.namespace) or header.recipient
