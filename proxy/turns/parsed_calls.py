"""Calls that a server has parsed already. Its indexes and ids are only hints, and each call is checked again."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from engine_adapter import CallPiece
from parsers import ChatTools, Event, Format, is_whole_json, recheck_call


@dataclass
class _PartialCall:
    """One call, as far as its pieces have arrived."""

    id: str | None
    whole: bool
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    def is_followed_by(self, piece: CallPiece) -> bool:
        """Whether the piece starts another call. Some servers number every call 0, or repeat the name in each piece."""
        if not piece.name or not self.name:
            return False
        if not self.pieces:
            return piece.id not in (None, self.id)
        restarts = piece.arguments[:1] in "{" and self.pieces[-1].rstrip().endswith("}")
        return piece.name != self.name or (restarts and is_whole_json("".join(self.pieces)))


class ParsedCalls:
    """Assembles the pieces of a chat route's `tool_calls` deltas into calls."""

    def __init__(self, format: Format, tools: ChatTools) -> None:
        self._format, self._tools = format, tools
        self._calls: list[_PartialCall] = []
        self._latest: dict[int | None, _PartialCall] = {}
        """The latest call under each of the server's indexes."""

    @property
    def look_complete(self) -> bool:
        return bool(self._calls) and is_whole_json("".join(self._calls[-1].pieces))

    def add(self, pieces: Iterable[CallPiece]) -> None:
        for piece in pieces:
            call = self._latest.get(piece.index)
            if call is None and not piece.name and self._calls:
                call = self._calls[-1]
            if call is None or call.is_followed_by(piece):
                self._calls.append(call := _PartialCall(piece.id, piece.whole))
            self._latest[piece.index] = call
            if piece.name and piece.name != call.name:
                call.name += piece.name
            if piece.arguments:
                call.pieces.append(piece.arguments)

    def finalize(self, finish: str) -> list[Event]:
        """Servers complete a cut-off call's JSON, so the last call before the limit cannot be trusted."""
        events = []
        for call in self._calls:
            cut_off = finish == "length" and call is self._calls[-1] and not call.whole
            events += recheck_call(call.name, "".join(call.pieces), self._format, self._tools, cut_off)
        self._calls, self._latest = [], {}
        return events
