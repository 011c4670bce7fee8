"""What a marker looks like, and sets of markers that one regex scan can find, whole or only begun."""

import re
from collections import defaultdict
from collections.abc import Collection
from functools import lru_cache
from os.path import commonprefix

TAG = re.compile(r"(<[^<>\s][^<>\n]*>|\[(?:/?[A-Z_]+|\|\w+\||unused\d+)\])")
"""The usual shapes of a marker: `<tag>`, `[TAG]`, `[|tag|]`, and a vocabulary's spare `[unused7]`."""


class MarkerSet:
    """Markers to look for together. Where several match, the longest wins. Get one with `marker_set`."""

    def __init__(self, texts: Collection[str]) -> None:
        self.texts = frozenset(texts)
        self.beginnings = frozenset(text[:end] for text in texts for end in range(1, len(text)))
        """Every proper prefix of a marker. Text that is one of these may yet grow into a marker."""
        self.whole = re.compile("|".join(_branches(self.texts, may_break_off=False)) or "(?!)")
        self.whole_or_begun = re.compile("|".join(_branches(self.texts, may_break_off=True)) or "(?!)")
        """Also matches the beginning of a marker at the very end of the text."""


@lru_cache(maxsize=2048)
def marker_set(*texts: str) -> MarkerSet:
    return MarkerSet({text for text in texts if text})


def _branches(texts: Collection[str], may_break_off: bool) -> list[str]:
    """Write the texts' trie as regex branches. With `may_break_off`, the text may end after any character."""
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
