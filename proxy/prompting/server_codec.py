"""Tokenising through the server's own routes, when the model's files cannot be read.

No route lists the control tokens, so we ask about each string in a request that is shaped like one.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

from engine_adapter.contract import Engine, Headers, ModelCard
from parsers import Vocabulary
from proxy.offload import offloaded
from proxy.prompting.codec import Codec, T, Tokens
from proxy.prompting.id_cache import IdCache
from proxy.prompting.shield import SEAL, Shield, shield_against

_TOKEN_SHAPE = re.compile(
    r"<[^<>\s]{1,64}>"
    r"|\[/?[A-Z_]{2,32}\]|\[[gs]MASK\]|\[control_\d{1,4}\]"  # Mistral, GLM
    r"|｜\w{1,32}｜"  # DeepSeek
    r"|[\[\]][a-z!]?~[a-z!]{0,2}[\[\]]"  # MiniMax
)
_LONGEST_TOKEN = 80
_MOST_QUESTIONS = 256
_MOST_REMEMBERED = 65_536
_AT_ONCE = 16
_WINDOW = 64 * 1024

_shield_against = lru_cache(maxsize=64)(shield_against)


def token_shapes(text: str) -> set[str]:
    """Also those inside another, as the bars are inside DeepSeek's tags."""
    outer = set(_TOKEN_SHAPE.findall(text))
    return outer | {inner for shape in outer for inner in _TOKEN_SHAPE.findall(shape[1:])}


def _shapes_in(text: str) -> set[str]:
    """In overlapping windows, since a regex holds the interpreter's lock for as long as it runs."""
    windows = (text[at : at + _WINDOW + _LONGEST_TOKEN] for at in range(0, len(text), _WINDOW))
    return {shape for window in windows for shape in token_shapes(window)}


class ServerCodec(Codec):
    def __init__(self, engine: Engine, card: ModelCard) -> None:
        super().__init__()
        self._engine, self._card = engine, card
        self._control: set[str] = set()
        self._ordinary: set[str] = set()
        self._cache = IdCache()

    async def learn(self, markers: Collection[str], ends: Collection[str], headers: Headers) -> None:
        shapes = {shape for marker in markers for shape in token_shapes(marker)} | set(markers)
        ids = await self._ask_about(shapes, headers)
        stop_ids = frozenset(ids[end] for end in ends if end in ids)
        self.vocabulary = Vocabulary({id: text for text, id in ids.items()}, stop_ids)

    async def shielded(self, build: Callable[[Shield], Awaitable[T]], headers: Headers) -> tuple[T, Shield]:
        """The tokens known so far nearly always do. Only a request that shows a new one is built again."""
        known, texts = frozenset(self._control), list[str]()
        shield = _shield_against(known)

        def noting(text: str) -> str:
            texts.append(text)
            return shield(text)

        built = await build(noting)
        shapes = await offloaded(lambda: _shapes_in("\n".join(texts)), size=sum(map(len, texts)))
        unknown = sorted(shapes - self._control - self._ordinary, key=lambda shape: ("|" not in shape, shape))
        await self._ask_about(set(unknown[:_MOST_QUESTIONS]), headers)
        # What there was no time to ask about is shielded as well.
        tokens = frozenset({*self._control, *unknown[_MOST_QUESTIONS:]})
        if tokens == known:
            return built, shield
        shield = await asyncio.to_thread(_shield_against, tokens)
        return await build(shield), shield

    async def encode(self, text: str, headers: Headers, continues: bool = False, most: int | None = None) -> list[int]:
        first, *rest = await offloaded(lambda: self._cut(text), tokenised=len(text))
        ids = list(await (self._ids_going_on if continues else self._ids)(first, headers))
        for start in range(0, len(rest), _AT_ONCE):
            batch = rest[start : start + _AT_ONCE]
            for piece in await asyncio.gather(*(self._ids_going_on(piece, headers) for piece in batch)):
                ids += piece
        return ids

    async def decode(self, tokens: Tokens, headers: Headers) -> str:
        assert not isinstance(tokens, str)
        return await self._engine.detokenize(self._card, tokens, headers)

    async def _ask_about(self, shapes: set[str], headers: Headers) -> dict[str, int]:
        """The ids of those that are control tokens."""
        ids = await self._engine.single_tokens(self._card, shapes, headers) if shapes else {}
        if len(self._ordinary) > _MOST_REMEMBERED:
            self._ordinary = set()
        self._control = self._control | ids.keys()  # A thread may be reading the old set.
        self._ordinary |= shapes - ids.keys()
        return ids

    def _cut(self, sealed: str) -> list[str]:
        """A cut changes the tokens around it, so a seal makes one only where it breaks up what may be a token."""
        pieces = sealed.split(SEAL)
        text = "".join(pieces)

        def splits_a_token(at: int) -> bool:
            near = text[max(at - _LONGEST_TOKEN, 0) : at + _LONGEST_TOKEN]
            suspects = self._control | token_shapes(near) - self._ordinary
            return any(token in text[max(at - len(token) + 1, 0) : at + len(token) - 1] for token in suspects)

        cuts = filter(splits_a_token, accumulate(map(len, pieces[:-1])))
        return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]

    async def _ids_going_on(self, text: str, headers: Headers) -> Sequence[int]:
        """Some tokenizers put a space of their own before a text. None does after a newline."""
        if not text[:1].isspace():
            newline, anchored = await self._ids("\n", headers), await self._ids("\n" + text, headers)
            if list(anchored[: len(newline)]) == list(newline):
                return anchored[len(newline) :]
        return await self._ids(text, headers)

    async def _ids(self, text: str, headers: Headers) -> Sequence[int]:
        if (ids := self._cache.get(text)) is None:
            self._cache.put(text, ids := await self._engine.tokenize(self._card, text, headers))
        return ids
