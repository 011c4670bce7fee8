"""Each token's text, learnt from a server whose model files we cannot read.

With it, a step of several tokens can be read token by token, and a special token can be told from text.
"""

import re
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import aclosing

from cachetools import LRUCache

from engine_adapter import MAX_HELD_TOKENS, PARTIAL_CHARACTER, End, EngineError, Step, Stream
from parsers import MarkerSet

_IDS_A_REQUEST = 8192
_MOST_IDS = 2**20
LONGEST_TOKEN = 32

Decode = Callable[[list[int]], Awaitable[str]]


class TokenTable:
    """A vocabulary's texts."""

    def __init__(self, texts: Sequence[str], special: Collection[str]) -> None:
        self.texts = texts
        """By id. It is empty for a token that holds part of a character."""
        self._known = frozenset(texts)
        self._special = re.compile(f"({MarkerSet(special).whole.pattern})")
        self._characters = LRUCache[tuple[int, ...], str](65_536)

    async def unparsed(self, stream: Stream, decode: Decode) -> Stream:
        """Each step that has ids gets their text, in place of what the server's parser made of it."""
        parts, has_ids = list[int](), False
        async with aclosing(stream):
            async for items in stream:
                steps: list[Step | End] = []
                for item in items:
                    if isinstance(item, Step) and item.ids:
                        text, has_ids = "".join([await self._text(id, parts, decode) for id in item.ids]), True
                        steps.append(Step(text, item.ids, item.logprobs))
                    elif isinstance(item, End) or not has_ids:
                        steps.append(item)
                if steps:
                    yield steps

    async def _text(self, id: int, parts: list[int], decode: Decode) -> str:
        """`parts` holds the ids of an unfinished character. Only the server can put those together."""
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
        """Without ids, the longest token that fits stands for the one that the model wrote."""
        if text in self._known:
            return (text,)
        parts = enumerate(self._special.split(text))
        return [token for at, part in parts for token in ([part] if at % 2 else self._longest_first(part))]

    def _longest_first(self, text: str) -> Iterator[str]:
        start = 0
        while start < len(text):
            ends = range(min(start + LONGEST_TOKEN, len(text)), start + 1, -1)
            end = next((end for end in ends if text[start:end] in self._known), start + 1)
            yield text[start:end]
            start = end


async def token_texts(decode: Decode, separator: str, separator_id: int) -> list[str]:
    """No route gives the vocabulary or its size, so ids are decoded in order until they run out."""
    texts, count = list[str](), _IDS_A_REQUEST
    while count and len(texts) < _MOST_IDS:
        ids = range(len(texts), len(texts) + count)
        others = [id for id in ids if id != separator_id]
        try:
            found = (await decode([each for id in others for each in (separator_id, id)])).split(separator)[1:]
        except EngineError as error:
            if error.is_outage and count == 1:  # A gateway may only object to the size.
                raise
            found = []
        if len(found) != len(others):
            count //= 2  # Some servers refuse an id past the last. Others skip it.
            continue
        if separator_id in ids:
            found.insert(separator_id - ids.start, separator)
        if not any(found):
            break
        texts += ["" if PARTIAL_CHARACTER in text else text for text in found]
    return texts
