"""What a marker looks like, and sets of literal markers that one regex scan finds, whole or begun."""

import re
from collections import defaultdict
from collections.abc import Collection
from functools import lru_cache
from os.path import commonprefix

TAG = re.compile(r"(<[^<>\s][^<>\n]*>|\[(?:/?[A-Z_]+|\|\w+\||unused\d+)\])")
"""The usual shapes of a marker: `<tag>`, `[TAG]`, `[|tag|]`, and a vocabulary's spare `[unused7]`."""


class MarkerSet:
    """Literals to look for. The longest wins."""

    def __init__(self, texts: Collection[str]) -> None:
        self.texts = frozenset(texts)
        self.beginnings = frozenset(text[:end] for text in texts for end in range(1, len(text)))
        self.whole = re.compile("|".join(_branches(self.texts, may_break_off=False)) or "(?!)")
        self.whole_or_begun = re.compile("|".join(_branches(self.texts, may_break_off=True)) or "(?!)")


@lru_cache(maxsize=2048)
def marker_set(*texts: str) -> MarkerSet:
    return MarkerSet({text for text in texts if text})


def _branches(texts: Collection[str], may_break_off: bool) -> list[str]:
    """A trie as a regex. With `may_break_off`, the end of the text also matches anywhere past a first character."""
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for text in filter(None, texts):
        groups[text[0]].append(text)
    branches = []
    for group in groups.values():
        # A stem is written flat, since one group for each character of a long marker would overflow `re`'s parser.
        stem = commonprefix(group)  # noqa: RUF071 (these are not paths)
        first, *later = map(re.escape, stem)
        forks = _branches([text[len(stem) :] for text in group], may_break_off)
        if may_break_off:
            later = [r"\Z|", *(rf"(?:{character}|\Z)" for character in later)]
            forks.append(r"\Z")
        if stem in group:
            forks.append("")
        branches.append(f"{first}(?:{''.join(later)}(?:{'|'.join(forks)}))")
    return branches
