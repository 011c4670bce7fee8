"""A call while it is being read. Body readers name it and write its arguments, as JSON text."""

import re
from collections.abc import Collection

from parsers.events import Arguments, Call, CallOpened, Event, EventSink, IsLive, Note, never_live
from parsers.markers import MarkerSet
from parsers.reading.bodies.json_checks import members_of
from parsers.reading.tape import Mismatch, Reading, Sink, Tape, discard
from parsers.schema.types import ANYTHING
from parsers.tool_names import ToolNames

_FIRST_KEY = re.compile(r'\{\s*"((?:[^"\\]|\\.)*+)"\s*:')
_PIECES_UP_TO_FIRST_KEY = 3
"""Readers write a bracket, a space and then the key."""
_WRAPPER_KEYS = frozenset({"arguments", "args", "parameters", "params", "input", "kwargs"})


class PendingCall:
    """What is known so far of the call that is being read. It holds the arguments, or streams them if live."""

    def __init__(
        self,
        tools: ToolNames,
        emit: EventSink = discard,
        is_live: IsLive = never_live,
        bare: bool = False,
        by_id: bool = False,
        is_draft: bool = False,
    ) -> None:
        self.tools, self._emit, self._is_live = tools, emit, is_live
        self.bare = bare
        """Whether no marker announced the call. Only a declared tool's name then shows that it is one."""
        self._by_id = by_id
        """Whether the opener came as a marker token. If so, only marker tokens count as markers inside a value."""
        self.is_draft = is_draft
        """Whether the call counts only if no text follows it."""
        self.name: str | None = None
        self.types = ANYTHING
        self.repairs: set[str] = set()
        self.is_committed = False
        """Whether enough has been read to show that this is a call, valid or damaged, and not a mention."""
        self.is_reported = False
        """Whether some of this call, or of an earlier one under the same opener, has been emitted."""
        self.last_value: int | None = None
        """The offset at which the latest string began. If it never closed, it has swallowed the call's end."""
        self.value_closers: set[str] = set()
        """The closers of the call's raw values. Nothing in such a value is escaped, so it may quote any marker."""
        self.quotable_openers: Collection[str] = ()
        """The openers of calls that a value can quote unchanged. A JSON string cannot, because of its escapes."""
        self.likely_ends: MarkerSet | None = None
        """The markers at which the call probably ends, for `gather`."""
        self._pieces: list[str] = []
        self._is_open = self._is_flowing = False

    def take_name(self, written: str) -> None:
        name = self.tools.identify(written) if self.bare else self.tools.identify_called(written)
        if name is None or (self.bare and name not in self.tools.declared):
            raise Mismatch
        if name != written:
            self.repairs.add("garbled_name")
        self.name, self.types = name, self.tools.types_of(name)
        self.is_committed |= self.bare

    @property
    def is_declared(self) -> bool:
        return self.name in self.tools.declared

    @property
    def may_be_declared(self) -> bool:
        """Whether the tool is declared, or is taken on trust because the tools are unknown."""
        return self.is_declared or not self.tools.known

    @property
    def streams(self) -> bool:
        return self.name is not None and self.may_be_declared and self._is_live(self.name)

    def gather(self, tape: Tape) -> Reading[str]:
        """Wait for the likely end of a call that is held anyway, and return the text up to there."""
        if self.likely_ends is None or self.is_draft or self.streams:
            return ""
        return (yield from tape.gather(self.likely_ends))

    def is_data(self, tape: Tape, marker: str) -> bool:
        """Whether the marker that comes next inside a value is text, because it came in ordinary tokens."""
        return self._by_id and tape.is_spelled_out(marker)

    def begin_arguments(self, may_stream: bool = True) -> Sink:
        """Return the sink to which the arguments' JSON text is written."""
        assert self.name is not None
        self.is_committed = True
        if not (may_stream and self.streams):
            return self._pieces.append
        self.is_reported = self._is_open = True
        self._emit(CallOpened(self.name))
        return self._stream

    def take_arguments(self, arguments: str) -> None:
        self.begin_arguments()(arguments)

    def wrapped_value(self) -> str | None:
        """The value of a lone parameter that may only be a wrapper around the arguments."""
        text = "".join(self._pieces)
        if (first := _FIRST_KEY.match(text)) and self._may_wrap(first[1]) and len(members_of(text) or ()) == 1:
            return text[first.end() : -1].strip()
        return None

    def replace_arguments(self, arguments: str) -> None:
        assert not self._is_flowing
        self._pieces = [arguments]

    def events(self, start: int) -> list[Event]:
        """The finished call's events.

        A repair is trusted only if it leads to a declared tool, and a missing tag only if the tool has every key.
        """
        arguments = "".join(self._pieces)
        if (
            self.name is None
            or (members := members_of(arguments)) is None
            or (self.repairs and not self.may_be_declared)
        ):
            raise Mismatch
        if "missing_tag" in self.repairs and self.types.keys and not members.keys() <= self.types.keys.keys():
            raise Mismatch
        held = [Arguments(arguments)] if self._is_open and not self._is_flowing else []
        return [*held, *map(Note, sorted(self.repairs)), Call(self.name, arguments, start)]

    def _may_wrap(self, key: str) -> bool:
        return key in _WRAPPER_KEYS and self.types.rules_out(key)

    def _stream(self, piece: str) -> None:
        """Stream the arguments, once their first key shows that they are not wrapped."""
        if not piece:
            return
        self._pieces.append(piece)
        if self._is_flowing:
            self._emit(Arguments(piece))
        elif len(self._pieces) <= _PIECES_UP_TO_FIRST_KEY:
            first = _FIRST_KEY.match(text := "".join(self._pieces))
            if first and not self._may_wrap(first[1]):
                self._is_flowing = True
                self._emit(Arguments(text))
