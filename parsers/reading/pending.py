"""A call while it is being read. Body readers name it and write its arguments, as JSON text."""

from parsers.events import Arguments, Call, CallOpened, Emit, Event, IsLive, Note, never_live
from parsers.reading.tape import Broken, Sink, Tape, discard
from parsers.shape import ANYTHING
from parsers.toolbox import Toolbox


class PendingCall:
    def __init__(
        self,
        toolbox: Toolbox,
        emit: Emit = discard,
        is_live: IsLive = never_live,
        bare: bool = False,
        by_id: bool = False,
    ) -> None:
        self.toolbox, self._emit, self._is_live = toolbox, emit, is_live
        self.bare = bare
        """No marker says that this is a call, so only a declared name does."""
        self._by_id = by_id
        """Its opener came as the marker's own token, so inside a value only such tokens are markers."""
        self.name: str | None = None
        self.shape = ANYTHING
        self.repairs: set[str] = set()
        self.committed = False
        """Enough has been read that this is a call, sound or not, and no mere mention of a marker."""
        self.irrevocable = False
        """Some of it, or of a call under the same opener, has been reported."""
        self.last_value: int | None = None
        """Where the latest string began. If it never closed, it has swallowed whatever followed the call."""
        self._pieces: list[str] = []

    def take_name(self, written: str) -> None:
        name = self.toolbox.identify(written)
        if name is None or (self.bare and name not in self.toolbox.shapes):
            raise Broken
        if name != written:
            self.repairs.add("garbled_name")
        self.name, self.shape = name, self.toolbox.shape(name)
        self.committed |= self.bare

    @property
    def listed(self) -> bool:
        return self.name in self.toolbox.shapes

    @property
    def declared(self) -> bool:
        """Listed, or taken on trust because the tools are unknown."""
        return self.listed or not self.toolbox.known

    def is_data(self, tape: Tape, marker: str) -> bool:
        """Whether the marker that comes next inside a value is only spelled like one."""
        return self._by_id and tape.spelled(marker)

    def begin_arguments(self, may_stream: bool = True) -> Sink:
        assert self.name is not None
        self.committed = True
        if not (may_stream and self.declared and self._is_live(self.name)):
            return self._pieces.append
        self.irrevocable = True
        self._emit(CallOpened(self.name))
        return self._stream

    def take_arguments(self, arguments: str) -> None:
        self.begin_arguments()(arguments)

    def events(self, start: int) -> list[Event]:
        """The finished call. A repair is only trusted when it leads to a declared tool."""
        if self.name is None or not self._pieces or (self.repairs and not self.declared):
            raise Broken
        return [*map(Note, sorted(self.repairs)), Call(self.name, "".join(self._pieces), start)]

    def _stream(self, piece: str) -> None:
        if piece:
            self._pieces.append(piece)
            self._emit(Arguments(piece))
