"""Tokenising through the server's own routes, when the model's files cannot be read.

No route lists the control tokens. So we find each string in a request that is shaped like one, such as `<|end|>`, and
ask the server whether it is a single token. Here such a string is called a shape.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, pairwise

from engine_adapter import EngineAdapter, Headers, ModelCard, Stream
from parsers import Vocabulary
from proxy.offload import offloaded
from proxy.prompting.codec import Codec, EncodedPrompt, IdCache, T, without_html_lookalikes
from proxy.prompting.detokenizers import Detokenizer, ServerDetokenizer
from proxy.prompting.shield import SEAL, Shield, shield_against
from proxy.prompting.token_table import TokenTable, token_texts

_TOKEN_SHAPE = re.compile(
    r"<[^<>\s]{1,64}>"
    r"|\[/?[A-Z_]{2,32}\]|\[[gs]MASK\]|\[control_\d{1,4}\]"  # Mistral, GLM
    r"|｜\w{1,32}｜"  # DeepSeek
    r"|[\[\]][a-z!]?~[a-z!]{0,2}[\[\]]"  # MiniMax
)
_SPECIAL = re.compile(
    r"<(?!\|(?:fim_|file|repo))(?:[|｜][^<>]*|[^<>]*[|｜]|pad|unk|bos|eos|SPECIAL_\d+)>|\[control_\d+\]"
)
"""No route says which tokens are special. We take these shapes to be, except the tokens that code models write."""
_MAX_SHAPE_CHARACTERS = 80
_SHAPES_PER_REQUEST = 2048
_MAX_REMEMBERED = 65_536
_MAX_CONCURRENT_REQUESTS = 16
_WINDOW_CHARACTERS = 64 * 1024
"""How much text one regex call scans."""


def token_shapes(text: str) -> set[str]:
    """The strings in `text` that are shaped like a control token, including any that lies inside another."""
    outer = set(_TOKEN_SHAPE.findall(text))
    return outer | {inner for shape in outer for inner in _TOKEN_SHAPE.findall(shape[1:])}


def _shapes_in(text: str) -> set[str]:
    """`token_shapes` for a long text. It is scanned in windows, since a regex holds the interpreter's lock."""
    windows = (
        text[at : at + _WINDOW_CHARACTERS + _MAX_SHAPE_CHARACTERS] for at in range(0, len(text), _WINDOW_CHARACTERS)
    )
    return {shape for window in windows for shape in token_shapes(window)}


async def _in_batches(ask: Callable[[str], Awaitable[T]], texts: list[str]) -> list[T]:
    """Ask about each text, with only a few requests in flight at once."""
    answers: list[T] = []
    for start in range(0, len(texts), _MAX_CONCURRENT_REQUESTS):
        answers += await asyncio.gather(*map(ask, texts[start : start + _MAX_CONCURRENT_REQUESTS]))
    return answers


class ServerCodec(Codec):
    """The codec for a server that takes ids, when we have no tokenizer."""

    def __init__(self, engine: EngineAdapter, card: ModelCard) -> None:
        super().__init__()
        self._engine, self._card = engine, card
        self._control: frozenset[str] = frozenset()
        """The shapes that are known to be control tokens."""
        self._shielded = self._control
        """The control tokens that `shield` knows."""
        self._separator: tuple[str, int] | None = None
        """The text and id of a token that ends a turn. It separates several texts in one request."""
        self._ordinary: set[str] = set()
        """The shapes that are known not to be control tokens."""
        self._cache = IdCache()
        self._table: TokenTable | None = None

    async def learn_markers(self, markers: Collection[str], ends: Collection[str], headers: Headers) -> None:
        """Find out which of the format's markers and ends of turn are single tokens, and their ids."""
        shapes = {shape for marker in markers for shape in token_shapes(marker)} | set(markers)
        ids = await self._ask_about([*shapes], headers)
        stop_ids = frozenset(ids[end] for end in ends if end in ids)
        self._separator = next(((end, ids[end]) for end in ends if end in ids and _TOKEN_SHAPE.fullmatch(end)), None)
        self.vocabulary = Vocabulary({id: text for text, id in ids.items()}, stop_ids)

    async def learn_table(self, role_headers: str, headers: Headers) -> None:
        """Fetch every token's text, for a server that returns ids. Call `learn_markers` first.

        `role_headers` is a piece of a rendered prompt. The tokens that the template put in it count as special.
        """
        if self._separator is None:
            return
        texts = await token_texts(lambda ids: self.decode(ids, headers), *self._separator)
        markers, in_headers = self.vocabulary.markers, token_shapes(role_headers)
        control = {
            id: text
            for id, text in enumerate(texts)
            if (text in in_headers or _SPECIAL.fullmatch(text)) and id not in markers
        }
        self.vocabulary = replace(self.vocabulary, control_ids=frozenset(control))
        self.control_texts = without_html_lookalikes(control.values())
        self._table = TokenTable(texts, {*self.control_texts, *markers.values()}) if texts else None

    def with_raw_text(self, stream: Stream, headers: Headers) -> Stream:
        if not (self._table and (separator := self._separator)):
            return stream

        async def decode(ids: list[int]) -> str:
            # A decoder may drop the space at the start of a text.
            return (await self.decode([separator[1], *ids], headers)).removeprefix(separator[0])

        return self._table.with_raw_text(stream, decode)

    def detokenizer(self) -> Detokenizer:
        return ServerDetokenizer(self.vocabulary.markers, self._table)

    async def shielded(self, build: Callable[[Shield], Awaitable[T]], headers: Headers) -> tuple[T, Shield]:
        """The current shield is nearly always enough. Only a request with a new control token is built twice."""
        known, shield = self._shielded, self.shield
        texts: list[str] = []

        def recording_shield(text: str) -> str:
            texts.append(text)
            return shield(text)

        built = await build(recording_shield)
        shapes = await offloaded(lambda: _shapes_in("\n".join(texts)), size=sum(map(len, texts)))
        unknown = list(shapes - self._control - self._ordinary)
        for start in range(0, len(unknown), _SHAPES_PER_REQUEST):
            await self._ask_about(unknown[start : start + _SHAPES_PER_REQUEST], headers)
        if (tokens := self._control) == known:
            return built, shield
        shield = await asyncio.to_thread(shield_against, tokens)
        self._shielded, self.shield = tokens, shield
        return await build(shield), shield

    async def encode(
        self, text: str, headers: Headers, continues: bool = False, max_tokens: int | None = None
    ) -> list[int]:
        first, *rest = await offloaded(lambda: self._cut(text), chars_to_tokenize=len(text))
        ids = list(await (self._ids_after_text if continues else self._ids)(first, headers))
        for piece in await _in_batches(lambda piece: self._ids_after_text(piece, headers), rest):
            ids += piece
        return ids

    async def decode(self, tokens: EncodedPrompt, headers: Headers) -> str:
        assert not isinstance(tokens, str)
        return await self._engine.detokenize(self._card, tokens, headers)

    async def _ask_about(self, shapes: list[str], headers: Headers) -> dict[str, int]:
        """Find out and remember which of these shapes are control tokens. Returns the ids of those that are."""
        found = zip(shapes, await self._ids_of_each(shapes, headers), strict=True)
        control = {shape: ids[0] for shape, ids in found if len(ids) == 1}
        if len(self._ordinary) > _MAX_REMEMBERED:
            self._ordinary = set()
        self._control = self._control.union(control)
        self._ordinary.update(shape for shape in shapes if shape not in control)
        return control

    async def _ids_of_each(self, shapes: list[str], headers: Headers) -> list[list[int]]:
        """Tokenise each shape alone. A page of markup has thousands, so they go in one request, between separators."""
        if self._separator and len(shapes) > _MAX_CONCURRENT_REQUESTS:
            separator, separator_id = self._separator
            ids = await self._engine.tokenize(self._card, separator.join(shapes), headers)
            each = [list(run) for is_separator, run in groupby(ids, separator_id.__eq__) if not is_separator]
            if len(each) == len(shapes) == ids.count(separator_id) + 1:
                return each
        return await _in_batches(lambda shape: self._engine.tokenize(self._card, shape, headers), shapes)

    def _cut(self, sealed: str) -> list[str]:
        """Remove the seals, and cut the text at each one that breaks up what may be a control token.

        The pieces are tokenised apart. A cut changes the tokens around it, so the other seals make none.
        """
        pieces = sealed.split(SEAL)
        text = "".join(pieces)

        def splits_a_token(at: int) -> bool:
            near = text[max(at - _MAX_SHAPE_CHARACTERS, 0) : at + _MAX_SHAPE_CHARACTERS]
            suspects = self._control | token_shapes(near) - self._ordinary
            return any(token in text[max(at - len(token) + 1, 0) : at + len(token) - 1] for token in suspects)

        cuts = filter(splits_a_token, accumulate(map(len, pieces[:-1])))
        return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]

    async def _ids_after_text(self, text: str, headers: Headers) -> Sequence[int]:
        """The ids of text that follows other text. Some tokenizers add a leading space, but none after a newline."""
        if not text[:1].isspace():
            newline, anchored = await self._ids("\n", headers), await self._ids("\n" + text, headers)
            if list(anchored[: len(newline)]) == list(newline):
                return anchored[len(newline) :]
        return await self._ids(text, headers)

    async def _ids(self, text: str, headers: Headers) -> Sequence[int]:
        if (ids := self._cache.get(text)) is None:
            self._cache.put(text, ids := await self._engine.tokenize(self._card, text, headers))
        return ids
