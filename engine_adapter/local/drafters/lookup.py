"""Drafts what followed the last few tokens when they came before: agents copy paths, code and quotations.

A draft is no longer than the match that it rests on, so a chance repeat is cheap and a real copy gathers speed.
"""

from itertools import cycle, islice

from engine_adapter.local.drafters.drafter import Drafter
from engine_adapter.local.sequence import Sequence

MATCHES = (16, 8, 3)
"""Lengths of the suffix to look for, longest first."""


class Lookup(Drafter):
    name = "lookup"
    prior = 0.6

    def __init__(self) -> None:
        # One character for each token, so that the search is `str.rfind`.
        self._texts: dict[Sequence, str] = {}

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        return {sequence: _continuation(self._text(sequence), count) for sequence, count in wanted.items()}

    def forget(self, sequence: Sequence) -> None:
        self._texts.pop(sequence, None)

    def _text(self, sequence: Sequence) -> str:
        known = self._texts.get(sequence, "")
        text = self._texts[sequence] = known + "".join(map(chr, sequence.tokens[len(known) :]))
        return text


def _continuation(text: str, count: int) -> list[int]:
    if text.rfind(text[-MATCHES[-1] :], 0, -1) < 0:
        return []
    length, found = next((n, at) for n in MATCHES if (at := text.rfind(text[-n:], 0, -1)) >= 0)
    start = found + length
    matched = next((n for n in range(length, min(count, start)) if text[start - n - 1] != text[-n - 1]), count)
    # What runs into the end of the text is a loop, and goes round again.
    return [ord(token) for token in islice(cycle(text[start : start + count]), min(count, matched, start))]
