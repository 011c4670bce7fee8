"""Reading the header of a message, which says where the message goes. No word of it is ever text."""

import re
from dataclasses import dataclass

from parsers.declaration import Messages
from parsers.delimiter import delimiter
from parsers.markers import marker_set
from parsers.reading.tape import Reading, Tape

RECIPIENT = "to="
_WORD = re.compile(r"[^\s<{]*")
_MAX_WORD_LENGTH = 256
_MAX_FIELDS = 12


@dataclass
class MessageHeader:
    """What a message's header says."""

    start: int
    """The offset of the header, after the message's start marker if it has one."""
    channel: str | None = None
    recipient: str | None = None
    complete: bool = False
    """Whether the header reached the marker that starts the body."""


class HeaderReader:
    """Reads message headers, however a model orders or garbles their fields."""

    def __init__(self, tape: Tape, layout: Messages) -> None:
        self._tape, self._layout = tape, layout
        tags = {layout.start, delimiter(layout.start).tags[0], layout.channel or ""} - {""}
        self.starts = tags | {f" {RECIPIENT}", f"\n{RECIPIENT}"}
        """The texts that announce a header in running text."""
        self.fields = marker_set(*sorted(tags), layout.content_type or "", RECIPIENT, layout.body)
        """The markers that begin a field of a header, or its body."""
        self._text_words = [re.split(r"[>=]", header)[-1] for header in (layout.reasoning, layout.answer)]
        self._reasoning_word, self._answer_word = self._text_words
        self._role = delimiter(layout.start).pieces[-1]
        headers = (layout.reasoning, layout.answer, *layout.calls)
        channels = re.findall(rf"{re.escape(layout.channel)}(\w+)", " ".join(headers)) if layout.channel else []
        self._unmarked = marker_set(self._role, *channels)
        """The words that still belong to a header when the marker before them is lost."""

    def read(self) -> Reading[MessageHeader]:
        """Fields come in any order, and may repeat. A body with no marker begins at the first other word."""
        tape, layout = self._tape, self._layout
        header = MessageHeader(tape.offset)
        for _ in range(_MAX_FIELDS):
            before = tape.offset
            yield from tape.skip_space()
            field = yield from tape.accept(self.fields)
            if field == layout.body:
                yield from tape.accept(marker_set(layout.body))
                header.complete = True
                break
            if field == layout.start:
                header.start = tape.offset
            elif field:
                yield from self._read_field(field, header)
            elif not (yield from (self._read_unmarked if before == header.start else self._skip_unknown_word)(header)):
                tape.rewind(before)
                break
        return header

    def is_reasoning(self, header: MessageHeader) -> bool:
        return self._reasoning_word in (header.channel, header.recipient)

    def is_answer(self, header: MessageHeader) -> bool:
        return header.channel == self._answer_word

    def _read_field(self, field: str, header: MessageHeader) -> Reading[None]:
        tape, layout = self._tape, self._layout
        before = tape.offset
        yield from tape.skip_space()
        # After a space, only a word that headers use is a channel or a role. Any other may begin a sentence.
        if field not in (layout.content_type, RECIPIENT) and not (yield from tape.next(self._unmarked)):
            tape.rewind(before)
        start = tape.offset
        word = yield from tape.take_while(_WORD, _MAX_WORD_LENGTH)
        if field == layout.channel:
            header.channel = next((known for known in self._text_words if word.startswith(known)), word)
            if header.channel != word and not (yield from self._header_goes_on()):
                # With no marker after it, the name of the channel has run into the text.
                tape.rewind(start + len(header.channel))
        elif field == RECIPIENT:
            header.recipient = word or None
        elif layout.namespace and word.startswith(layout.namespace):
            header.recipient = header.recipient or word

    def _header_goes_on(self) -> Reading[bool]:
        """Whether a field comes next, or one more word and then the body."""
        tape = self._tape
        if (yield from tape.next(self.fields)):
            return True
        yield from tape.skip_space()
        yield from tape.take_while(_WORD, _MAX_WORD_LENGTH)
        return (yield from tape.next(self.fields)) == self._layout.body

    def _read_unmarked(self, header: MessageHeader) -> Reading[bool]:
        """Read a header's first word if it has no marker. It must be the role or a channel, and a field must follow."""
        tape = self._tape
        word = yield from tape.accept(self._unmarked)
        yield from tape.skip_space()
        is_header = bool(word and (yield from tape.next(self.fields)))
        if is_header and word != self._role:
            header.channel = word
        return is_header

    def _skip_unknown_word(self, header: MessageHeader) -> Reading[bool]:
        """Skip a word with no marker, such as `json`. It is the header's if a field or a tool's arguments follow it."""
        tape = self._tape
        if not (yield from tape.take_while(_WORD, _MAX_WORD_LENGTH)):
            return False
        yield from tape.skip_space()
        return bool((yield from tape.next(self.fields)) or (header.recipient and (yield from tape.peek()) == "{"))
