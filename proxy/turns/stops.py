"""The client's stop strings. They see only the answer, so none fires inside reasoning or a call."""

from collections.abc import Sequence


class Stops:
    def __init__(self, strings: Sequence[str], keeps: bool = False) -> None:
        """With `keeps`, the string that fires stays in the text."""
        self._keeps = keeps
        self._strings = [string for string in strings if string]
        self._initials = frozenset(string[0] for string in self._strings)
        self._held = ""
        self.fired: str | None = None

    def sift(self, text: str, may_fire: bool = True) -> str:
        """The text that is known to come before any stop string. The one that ends first fires."""
        if not self._held and self._initials.isdisjoint(text):
            return text
        text, self._held = self._held + text, ""
        if may_fire and (found := [string for string in self._strings if string in text]):
            self.fired = min(found, key=lambda string: (text.index(string) + len(string), -len(string)))
            return text[: text.index(self.fired)] + (self.fired if self._keeps else "")
        safe = min((_beginning(text, string) for string in self._strings), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def cut(self, whole: str) -> str:
        """What sifting would leave of a whole text."""
        fresh = Stops(self._strings, self._keeps)
        return fresh.sift(whole) + fresh.release()

    def release(self) -> str:
        held, self._held = self._held, ""
        return held


def _beginning(text: str, string: str) -> int:
    """Where the longest end of `text` starts that `string` could go on from."""
    at = text.find(string[0], max(len(text) - len(string) + 1, 0))
    while at >= 0 and not string.startswith(text[at:]):
        at = text.find(string[0], at + 1)
    return at if at >= 0 else len(text)
