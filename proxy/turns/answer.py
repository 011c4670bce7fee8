"""The text of a reply, on its way to the client."""

from collections.abc import Sequence

from parsers import Content, is_whole_json
from proxy.turns.stops import Stops


class Answer:
    """The client's stop strings end it. Text that an output schema has yet to judge is held."""

    def __init__(self, stop: Sequence[str], keeps_stop: bool = False) -> None:
        self._stops = Stops(stop, keeps_stop) if stop else None
        self.has_stops = bool(stop)
        self.is_too_short = False
        """The client wants more tokens yet, so no stop string fires."""
        self.has_begun = self.follows_a_call = False
        self._skipped = ""
        self.pieces: list[str] = []
        """Kept only where a schema will judge them."""
        self.is_held = False

    @property
    def stop_string(self) -> str | None:
        return self._stops.fired if self._stops else None

    @property
    def whole(self) -> str:
        """The kept pieces, as the client gets them."""
        text = "".join(self.pieces)
        return self._stops.cut(text) if self._stops else text

    @property
    def is_whole_container(self) -> bool:
        """A number could always go on. An object or an array that has closed cannot."""
        return self.whole.rstrip().endswith(("}", "]")) and is_whole_json(self.whole)

    def keep(self, text: str) -> list[Content]:
        self.pieces.append(text)
        return [] if self.is_held else self.say(text)

    def say(self, text: str) -> list[Content]:
        if self._stops and self.follows_a_call and not self.has_begun:
            # The line break after a call is left out of the answer, but a stop string may begin with it.
            text, self._skipped = "\n" + text, "\n"
        self.has_begun = True
        if self._stops and (text := self._stops.sift(text, may_fire=not self.is_too_short)):
            text, self._skipped = text.removeprefix(self._skipped), ""
        return [Content(text)] if text else []

    def release(self) -> list[Content]:
        """All that was held, because a call or the end of the turn comes next."""
        events = self.say("".join(self.pieces)) if self.is_held else []
        self.is_held = False
        if self._stops and (begun := self._stops.release().removeprefix(self._skipped)):
            events.append(Content(begun))
        return events
