"""Drafts by prompt lookup: what followed the last few tokens when they came before. Agents copy paths and code.

A draft is no longer than the match that it rests on, so a chance repeat is cheap and a real copy gathers speed.
"""

from itertools import cycle, islice

from engine_adapter.local.drafters.base import Drafter
from engine_adapter.local.sequence import Sequence

SUFFIX_TOKENS = (16, 8, 3)
"""Lengths of the suffix to look for, longest first."""


class LookupDrafter(Drafter):
    """Drafts from a sequence's own earlier tokens."""

    name = "lookup"
    prior = 0.6

    def __init__(self) -> None:
        # Each sequence is kept as a string with one character for each token, so that `str.rfind` can search it.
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
    """Up to `count` tokens that followed the latest earlier occurrence of the text's suffix."""
    if text.rfind(text[-SUFFIX_TOKENS[-1] :], 0, -1) < 0:
        return []
    length, found = next((n, at) for n in SUFFIX_TOKENS if (at := text.rfind(text[-n:], 0, -1)) >= 0)
    start = found + length
    # The match may reach further back than the suffix that found it.
    matched = next((n for n in range(length, min(count, start)) if text[start - n - 1] != text[-n - 1]), count)
    # A continuation that reaches the end of the text means that the text is looping, so it repeats.
    return [ord(token) for token in islice(cycle(text[start : start + count]), min(count, matched, start))]
