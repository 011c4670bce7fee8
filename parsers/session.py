"""A session reads one generation's output. It does no I/O, and knows only a format and the tools."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from parsers.declaration import Format
from parsers.events import Content, Event, IsLive, never_live
from parsers.format_markers import markers_of
from parsers.formats import find_format
from parsers.markers import marker_set
from parsers.reading.message_reader import MessageReader
from parsers.reading.tape import ReaderContext, Reading, Tape
from parsers.reading.turn_reader import TurnReader
from parsers.tool_names import ChatTools, ToolNames


@dataclass(frozen=True)
class Vocabulary:
    """The token ids that mean more to a session than their text does."""

    markers: Mapping[int, str] = field(default_factory=dict)
    """The text of each token that is a marker of the format, or a part of one."""
    stop_ids: Collection[int] = frozenset()
    control_ids: Collection[int] = frozenset()
    """The other special tokens. Outside a call, their text is dropped."""

    @cached_property
    def notable_ids(self) -> frozenset[int]:
        """All of the ids above. Any other token can be fed as plain text."""
        return frozenset({*self.markers, *self.stop_ids, *self.control_ids})


_NO_IDS = Vocabulary()


class TokenResult(NamedTuple):
    """What one token brought about, and whether it stopped the turn."""

    events: list[Event]
    is_stop: bool
    record_token: bool
    """Whether the token counts as output, in usage too. As in vLLM, the stop token does, and none after it."""


class Session:
    """The parser for one generation. Feed it text or tokens, then finalize it. Get one with `open_session`."""

    in_reasoning: bool
    """Whether text that comes now is reasoning."""

    def __init__(
        self,
        format: Format,
        tools: ChatTools | None,
        prompt: str,
        vocabulary: Vocabulary,
        is_live: IsLive,
        reads_bare_json: bool,
    ) -> None:
        self._events: list[Event] = []
        self._tape = tape = Tape()
        tape.marker_tokens = tuple(vocabulary.markers.values())
        self._vocabulary = vocabulary
        self._stopped = False
        reader = MessageReader if format.messages else TurnReader
        context = ReaderContext(
            tape, format, markers_of(format), ToolNames(tools), self._events.append, is_live, reads_bare_json
        )
        self._reader = reader(context)
        self._reading = self._reader.read(prompt) if self._reader.watched.texts else self._read_plainly()
        self._wake()

    @property
    def length(self) -> int:
        """How many characters have been fed so far."""
        return self._tape.base + len(self._tape.text)

    @property
    def in_call(self) -> bool:
        return self._reader.in_call

    @property
    def reasoning_end(self) -> int | None:
        """The offset in the output at which the latest reasoning stopped, once it has."""
        return self._reader.reasoning_end

    def feed(self, text: str) -> list[Event]:
        """Read any piece of text, cut anywhere."""
        tape = self._tape
        if tape.wakes(text):
            tape.text += text
            self._wake()
        elif text:
            # The chunk holds no marker that the reader is waiting for, so the reader sleeps on.
            tape.past.append(text)
            tape.base += len(text)
            # This is `TextDestination.write`, inlined for the case that nearly every token of text takes.
            if (destination := self._destination) and destination.is_flowing:
                if not text[-1].isspace():
                    if destination.space:
                        text, destination.space = "".join(destination.space) + text, []
                    return [destination.kind(text)]
                if text.isspace():
                    destination.space.append(text)
                    return []
            tape.sink(text)
        if not self._events:
            return []
        events = self._events.copy()
        self._events.clear()
        return events

    def feed_token(self, token_id: int, text: str) -> TokenResult:
        """Read one token. `text` is what it adds to the output, in whole characters."""
        if self._stopped:
            return TokenResult([], True, False)
        if token_id in self._vocabulary.notable_ids:
            vocabulary = self._vocabulary
            if token_id in vocabulary.stop_ids:
                self._stopped = True
                return TokenResult([], True, True)
            if marker := vocabulary.markers.get(token_id):
                self._note_markers(marker, self.length + text.rfind(marker))
            elif not self._reader.in_call:
                text = ""
        return TokenResult(self.feed(text), False, True)

    def feed_written(self, text: str) -> list[Event]:
        """Read text that we wrote on the model's behalf, in which every marker is its own token."""
        self._note_markers(text, self.length)
        return self.feed(text)

    def finalize(self, finish: str = "stop") -> list[Event]:
        """End the turn with `stop` or `length`, and release what was held."""
        if finish not in ("stop", "length"):
            raise ValueError(f"finish must be 'stop' or 'length', not {finish!r}")
        self._tape.finish = finish
        self._wake()
        return self.feed("")

    def _note_markers(self, text: str, offset: int) -> None:
        """Record where the marker tokens stand. One token may hold another's text, so each is looked for."""
        for token in self._tape.marker_tokens:
            at = -1
            while (at := text.find(token, at + 1)) >= 0:
                self._tape.marker_token_offsets.add(offset + at)

    def _wake(self) -> None:
        """Run the reader until it needs more text, and note where text goes while it sleeps."""
        next(self._reading, None)
        destination = self._reader.destination
        self.in_reasoning = destination is self._reader.reasoning
        self._destination = destination if self._tape.sink == destination.write else None

    def _read_plainly(self) -> Reading[None]:
        """Read a format that has no markers, so that all text is content."""
        yield from self._tape.until(marker_set(), lambda text: self._events.append(Content(text)))


def open_session(
    format: str | Format,
    tools: ChatTools | None = None,
    prompt: str = "",
    *,
    vocabulary: Vocabulary | None = None,
    is_live: IsLive = never_live,
    reads_bare_json: bool = True,
) -> Session:
    """Start reading what a model writes after `prompt`.

    `tools` are OpenAI Chat tools, or None if they are unknown. `is_live` says which tools' arguments may stream.
    Without `reads_bare_json`, a call's JSON that lacks the format's opener stays an answer.
    """
    declared = find_format(format) if isinstance(format, str) else format
    return Session(declared, tools, prompt or "", vocabulary or _NO_IDS, is_live, reads_bare_json)
