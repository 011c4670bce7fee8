"""The content of a reply on its way to the client, and the client's stop strings.

Stop strings see only the content, so none fires inside reasoning or a call.
"""

from collections.abc import Sequence

from parsers import Content, is_whole_json


class AnswerBuffer:
    """One choice's content. It ends at a stop string, and can be held until an output schema has accepted it."""

    def __init__(self, stop: Sequence[str], keeps_stop: bool = False) -> None:
        self._stops = StopMatcher(stop, keeps_stop) if stop else None
        self.has_stops = bool(stop)
        self.is_below_min_tokens = False
        """While this is set, no stop string fires."""
        self.has_begun = self.follows_a_call = False
        self._added_newline = ""
        self.recorded: list[str] = []
        """The content that an output schema is to validate, piece by piece."""
        self.is_held = False

    @property
    def stop_string(self) -> str | None:
        return self._stops.fired if self._stops else None

    @property
    def recorded_text(self) -> str:
        """The recorded content as the client gets it: up to any stop string."""
        text = "".join(self.recorded)
        return self._stops.truncate(text) if self._stops else text

    @property
    def is_closed_json(self) -> bool:
        """Whether the content is a complete object or array. A number is never known to be complete."""
        return self.recorded_text.rstrip().endswith(("}", "]")) and is_whole_json(self.recorded_text)

    def record(self, text: str) -> list[Content]:
        """Keep the text for validation, and also send it unless the answer is held."""
        self.recorded.append(text)
        return [] if self.is_held else self.send(text)

    def send(self, text: str) -> list[Content]:
        if self._stops and self.follows_a_call and not self.has_begun:
            # The parser drops the line break after a call, but a stop string may begin with it.
            text = "\n" + text
            self._added_newline = "\n"
        self.has_begun = True
        if self._stops and (text := self._stops.feed(text, may_fire=not self.is_below_min_tokens)):
            text = text.removeprefix(self._added_newline)
            self._added_newline = ""
        return [Content(text)] if text else []

    def release(self) -> list[Content]:
        """Send all that is held, because a call or the end of the turn comes next."""
        events = self.send("".join(self.recorded)) if self.is_held else []
        self.is_held = False
        if self._stops and (partial_match := self._stops.release().removeprefix(self._added_newline)):
            events.append(Content(partial_match))
        return events


class StopMatcher:
    """Finds the first stop string in text that arrives in pieces. Text that may be the start of one is held."""

    def __init__(self, strings: Sequence[str], keeps_stop: bool = False) -> None:
        """With `keeps_stop`, the string that fires stays in the text."""
        self._keeps_stop = keeps_stop
        self._strings = [string for string in strings if string]
        self._first_characters = frozenset(string[0] for string in self._strings)
        self._held = ""
        self.fired: str | None = None

    def feed(self, text: str, may_fire: bool = True) -> str:
        """Return the text that is known to come before any stop string. The string that ends first fires."""
        if not self._held and self._first_characters.isdisjoint(text):
            return text
        text, self._held = self._held + text, ""
        if may_fire and (found := [string for string in self._strings if string in text]):
            self.fired = min(found, key=lambda string: (text.index(string) + len(string), -len(string)))
            return text[: text.index(self.fired)] + (self.fired if self._keeps_stop else "")
        safe = min((_start_of_partial_match(text, string) for string in self._strings), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def truncate(self, text: str) -> str:
        """A complete text, up to its first stop string."""
        fresh = StopMatcher(self._strings, self._keeps_stop)
        return fresh.feed(text) + fresh.release()

    def release(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_partial_match(text: str, string: str) -> int:
    """Where the longest suffix of `text` starts that is a prefix of `string`. With none, the end of the text."""
    at = text.find(string[0], max(len(text) - len(string) + 1, 0))
    while at >= 0 and not string.startswith(text[at:]):
        at = text.find(string[0], at + 1)
    return at if at >= 0 else len(text)
