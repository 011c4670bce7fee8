"""Sets of literal markers, found in text by one regex scan."""

import re
from collections import defaultdict
from collections.abc import Collection
from functools import lru_cache


class Markers:
    """Literals to look for. The longest wins."""

    def __init__(self, texts: Collection[str]) -> None:
        self.texts = frozenset(texts)
        self.beginnings = frozenset(text[:end] for text in texts for end in range(1, len(text)))
        self.whole = re.compile("|".join(_branches(self.texts, [])) or "(?!)")
        self.whole_or_begun = re.compile("|".join(_branches(self.texts, [r"\Z"])) or "(?!)")


def _branches(texts: Collection[str], midway: list[str]) -> list[str]:
    """A trie as a regex. `midway` is what else may match where a marker is still unfinished."""
    rests: defaultdict[str, set[str]] = defaultdict(set)
    for text in filter(None, texts):
        rests[text[0]].add(text[1:])
    return [
        f"{re.escape(first)}(?:{'|'.join(_branches(rest, midway) + ([''] if '' in rest else midway))})"
        for first, rest in rests.items()
    ]


@lru_cache(maxsize=2048)
def markers(*texts: str) -> Markers:
    return Markers({text for text in texts if text})
