"""Each token's text, learnt from a server whose model files we cannot read.

With it, a step of several tokens can be read token by token, and a special token can be told from text.
"""

import re
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import aclosing

from cachetools import LRUCache

from engine_adapter import MAX_HELD_TOKENS, PARTIAL_CHARACTER, End, EngineError, Step, Stream
from parsers import MarkerSet

_IDS_PER_REQUEST = 8192
_MAX_VOCABULARY_SIZE = 2**20
MAX_TOKEN_CHARACTERS = 32
"""Longer tokens exist, but we do not look for them when we split a text."""

Decode = Callable[[list[int]], Awaitable[str]]


class TokenTable:
    """The text of every token in a vocabulary."""

    def __init__(self, texts: Sequence[str], special: Collection[str]) -> None:
        self.texts = texts
        """Indexed by id. The text is empty for a token that holds only part of a character."""
        self._known = frozenset(texts)
        self._special = re.compile(f"({MarkerSet(special).whole.pattern})")
        self._characters = LRUCache[tuple[int, ...], str](65_536)
        """A cache of the text that the server gave for a run of such tokens."""

    async def with_raw_text(self, stream: Stream, decode: Decode) -> Stream:
        """Give each step that has ids the text of those ids, in place of what the server's parser made of them."""
        parts: list[int] = []
        has_ids = False
        async with aclosing(stream):
            async for items in stream:
                steps: list[Step | End] = []
                for item in items:
                    if isinstance(item, Step) and item.ids:
                        has_ids = True
                        text = "".join([await self._text(id, parts, decode) for id in item.ids])
                        steps.append(Step(text, item.ids, item.logprobs))
                    elif isinstance(item, End) or not has_ids:
                        steps.append(item)
                if steps:
                    yield steps

    async def _text(self, id: int, parts: list[int], decode: Decode) -> str:
        """The text that this id adds. `parts` has the ids of an unfinished character, which the server must join."""
        if not parts and id < len(self.texts) and self.texts[id]:
            return self.texts[id]
        parts.append(id)
        if (text := self._characters.get(key := tuple(parts))) is None:
            text = self._characters[key] = await decode(parts)
        if text.endswith(PARTIAL_CHARACTER) and len(parts) < MAX_HELD_TOKENS:
            return ""
        parts.clear()
        return text

    def split(self, text: str) -> Sequence[str]:
        """Guess the tokens of text that came without ids, by taking the longest one that fits each time."""
        if text in self._known:
            return (text,)
        parts = enumerate(self._special.split(text))  # Every second part is a special token.
        return [token for at, part in parts for token in ([part] if at % 2 else self._longest_first(part))]

    def _longest_first(self, text: str) -> Iterator[str]:
        start = 0
        while start < len(text):
            ends = range(min(start + MAX_TOKEN_CHARACTERS, len(text)), start + 1, -1)
            end = next((end for end in ends if text[start:end] in self._known), start + 1)
            yield text[start:end]
            start = end


async def token_texts(decode: Decode, separator: str, separator_id: int) -> list[str]:
    """Every token's text, by id. No route gives the vocabulary or its size, so ids are decoded until they run out.

    `separator` is a special token. It goes before each id, so that the answer can be split again.
    """
    texts: list[str] = []
    count = _IDS_PER_REQUEST
    while count and len(texts) < _MAX_VOCABULARY_SIZE:
        ids = range(len(texts), len(texts) + count)
        others = [id for id in ids if id != separator_id]
        try:
            found = (await decode([each for id in others for each in (separator_id, id)])).split(separator)[1:]
        except EngineError as error:
            if error.is_outage and count == 1:  # With more ids, a gateway may only be objecting to the size.
                raise
            found = []
        if len(found) != len(others):
            count //= 2  # We asked past the last id, which some servers refuse and others skip.
            continue
        if separator_id in ids:
            found.insert(separator_id - ids.start, separator)
        if not any(found):
            break
        texts += ["" if PARTIAL_CHARACTER in text else text for text in found]
    return texts
