"""Guesses the rest of a short value from the text before it: names, numbers and quotations come from the prompt.

It matches characters and not tokens, since a word is tokenised differently after a quotation mark than after a space.
"""

import re

QUOTES = "\"'`"
_QUOTED = {quote: re.compile(rf"[^{quote}\n]{{0,80}}(?={quote})") for quote in QUOTES}
_WORD = r"\w*(?:[-./:@]+\w+)*"
_NUMBER = re.compile(r"\d*(?:,\d{3}\b)*(?:[-./:]\d+)*")
_NAME = re.compile(rf"{_WORD}(?: (?:of |the )*[A-Z]{_WORD})*")
_PLAIN = re.compile(_WORD)
MAX_SEARCHES = 32
"""`_find` gives up after this many matches that start in the middle of a word."""


def complete_value(value: str, source: str) -> str:
    """The rest of the value, as `source` has it. It is empty if the value seems whole or is not found."""
    if (start := _find(value, source)) < 0:
        return ""
    end, before = start + len(value), source[start - 1 : start]
    if before in _QUOTED and (quoted := _QUOTED[before].match(source, end)):
        return quoted[0]
    words = _NAME if source[start].isupper() else _PLAIN
    pattern = _NUMBER if value[0].isdigit() else words
    rest = pattern.match(source, end)
    return rest[0].replace(",", "") if rest else ""  # A JSON number has no thousands separators.


def _find(value: str, source: str) -> int:
    """The last place where a word starts with the value, or with the value in another case."""
    latest = -1
    for spelling in {value, value[0].swapcase() + value[1:]}:
        end = len(source)
        for _ in range(MAX_SEARCHES):
            start = source.rfind(spelling, 0, end)
            if start <= 0 or not source[start - 1].isalnum():
                latest = max(latest, start)
                break
            end = start + len(value) - 1
    return latest
