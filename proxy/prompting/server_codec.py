"""Tokenising through the server's own routes, when the model's files cannot be read.

No route lists the control tokens, so we ask about each string in a request that is shaped like one.
"""

import asyncio
import re
from collections.abc import Collection
from functools import lru_cache

from engine_adapter.contract import Engine, Headers, ModelCard
from parsers import Vocabulary
from proxy.offload import offloaded
from proxy.prompting.codec import Codec, Tokens, Visit
from proxy.prompting.shield import SEAL, Shield, shield_against, unshielded

# Angle brackets, Mistral's square ones, DeepSeek's bars, and MiniMax's tildes.
TOKEN_SHAPE = re.compile(r"<[^<>\s]{1,64}>|\[/?[A-Z_]{2,32}\]|｜\w{1,32}｜|[\[\]][a-z!]?~[a-z!]{0,2}[\[\]]")
_MOST_QUESTIONS = 256
_MOST_REMEMBERED = 65_536
_AT_ONCE = 16
_WINDOW = 64 * 1024

_shield = lru_cache(maxsize=64)(shield_against)


def token_shapes(text: str) -> set[str]:
    """Also those inside another, as the bars are inside DeepSeek's tags."""
    outer = set(TOKEN_SHAPE.findall(text))
    return outer | {inner for shape in outer for inner in TOKEN_SHAPE.findall(shape[1:])}


def _shapes_in(text: str) -> set[str]:
    """In overlapping windows, since a regex holds the interpreter's lock for as long as it runs."""
    return {shape for at in range(0, len(text), _WINDOW) for shape in token_shapes(text[at : at + _WINDOW + 80])}


class ServerCodec(Codec):
    def __init__(self, engine: Engine, card: ModelCard) -> None:
        self._engine, self._card = engine, card
        self._control: set[str] = set()
        self._ordinary: set[str] = set()

    async def learn(self, markers: Collection[str], ends: Collection[str], headers: Headers) -> None:
        shapes = {shape for marker in markers for shape in token_shapes(marker)} | set(markers)
        ids = await self._engine.single_tokens(self._card, shapes, headers)
        self._control |= ids.keys()
        stop_ids = frozenset(ids[end] for end in ends if end in ids)
        self.vocabulary = Vocabulary({id: text for text, id in ids.items()}, stop_ids)

    async def shield_for(self, visit: Visit, headers: Headers) -> Shield:
        texts: list[str] = []

        def note(text: str) -> str:
            texts.append(text)
            return text

        await visit(note)
        shapes = await offloaded(lambda: _shapes_in("\n".join(texts)), size=sum(map(len, texts)))
        unknown = shapes - self._control - self._ordinary
        asked = set(sorted(unknown, key=lambda shape: ("|" not in shape, shape))[:_MOST_QUESTIONS])
        if asked:
            self._control |= (await self._engine.single_tokens(self._card, asked, headers)).keys()
            self._ordinary = (
                self._ordinary if len(self._ordinary) < _MOST_REMEMBERED else set()
            ) | asked - self._control
        # What there was no time to ask about is shielded as well.
        tokens = frozenset(self._control | unknown - asked)
        return await offloaded(lambda: _shield(tokens), messages=len(tokens)) if tokens else unshielded

    async def encode(self, text: str, headers: Headers, continues: bool = False, most: int | None = None) -> list[int]:
        pieces, ids = text.split(SEAL), []
        anchor = await self._engine.tokenize(self._card, "\n", headers) if continues or len(pieces) > 1 else []

        async def tokenize(at: int) -> list[int]:
            if not (at or continues) or pieces[at][:1].isspace():
                return await self._engine.tokenize(self._card, pieces[at], headers)
            # After a newline, no tokenizer puts a space of its own before the piece.
            anchored = await self._engine.tokenize(self._card, "\n" + pieces[at], headers)
            alone = anchored[: len(anchor)] != anchor
            return await self._engine.tokenize(self._card, pieces[at], headers) if alone else anchored[len(anchor) :]

        for start in range(0, len(pieces), _AT_ONCE):
            for piece in await asyncio.gather(*map(tokenize, range(len(pieces))[start : start + _AT_ONCE])):
                ids += piece
        return ids

    async def decode(self, tokens: Tokens, headers: Headers) -> str:
        assert not isinstance(tokens, str)
        return await self._engine.detokenize(self._card, tokens, headers)
