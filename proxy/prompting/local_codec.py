"""Tokenising with the model's own files.

A prompt is cut at its control tokens, as the tokenizer itself would cut it, and each piece's ids are remembered.
"""

import copy
import re
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice

from tokenizers import Tokenizer

from engine_adapter import Headers, TokenDecoder
from parsers import MarkerSet, Vocabulary
from proxy.errors import too_long
from proxy.offload import cancellation_point, offloaded
from proxy.prompting.codec import Codec, EncodedPrompt, PackedPrompt, unlike_prose
from proxy.prompting.detokenizers import Detokenizer, LocalDetokenizer
from proxy.prompting.id_cache import IdCache
from proxy.prompting.shield import SEAL, shield_against

_SLICE = 32 * 1024
_SEAM = re.compile(r"\n[^\W\d]|[a-z] [a-z]|[a-z][,\"]")
_LEAD = "0"
_GOES_ON = SEAL + _LEAD
"""Starts each later slice of a long piece, so that the tokenizer does not take it for the start of a text."""

Piece = tuple[str, Sequence[int] | None]
"""Part of a prompt, with its ids if they are known."""


class LocalCodec(Codec):
    exact = True

    def __init__(
        self, tokenizer: Tokenizer, markers: Collection[str], template: str, stop_ids: Collection[int]
    ) -> None:
        """`template` is text in which the chat template's own tokens occur."""
        added = {
            id: token for id, token in tokenizer.get_added_tokens_decoder().items() if token.content.strip(" \t\r\n▁")
        }
        own = {id: token.content for id, token in added.items() if any(token.content in text for text in markers)}
        special = {id for id, token in added.items() if token.special}
        control = {id: token for id, token in added.items() if id in special | own.keys() or token.content in template}
        self.vocabulary = Vocabulary(own, frozenset(stop_ids), frozenset(special - own.keys() if markers else ()))
        self.control_texts = unlike_prose(added[id].content for id in self.vocabulary.control_ids)
        self._tokenizer, self._ordinary = tokenizer, _without_added_tokens(tokenizer)
        self._control = {token.content: (id, token) for id, token in control.items()}
        self._control_ids = frozenset(control)
        self._borders = MarkerSet(self._control)
        self._lead_ids = tokenizer.encode(_LEAD, add_special_tokens=False).ids
        self._decoder, self._single_tokens = TokenDecoder(tokenizer), set[str]()
        self._cache = IdCache()
        super().__init__(shield_against(self._control))

    async def encode(self, text: str, headers: Headers, continues: bool = False, most: int | None = None) -> list[int]:
        return (await self._encode(text, continues, most)).tolist()

    async def pack(self, text: str, headers: Headers, most: int | None = None) -> PackedPrompt:
        return await self._encode(text, False, most)

    async def may_split_a_token(self, text: str) -> bool:
        def has_a_forced_cut() -> bool:
            return not all(is_clean for piece in self._cut(text) for _, is_clean in self._slice_ends(piece))

        return len(text) > 2 * _SLICE and await offloaded(has_a_forced_cut, size=len(text))

    async def decode(self, tokens: EncodedPrompt, headers: Headers) -> str:
        assert not isinstance(tokens, str)
        # The batch call releases the interpreter's lock.
        return str((await offloaded(lambda: self._tokenizer.decode_batch([tokens], False), tokenised=len(tokens)))[0])

    def detokenizer(self) -> Detokenizer:
        return LocalDetokenizer(self._decoder, self.vocabulary.stop_ids, self._single_tokens)

    async def _encode(self, text: str, continues: bool, most: int | None) -> "array[int]":
        """Most of an agent's prompt is known, so only the rest decides whether a thread is needed."""

        def look_up() -> list[Piece]:
            first, *rest = self._cut(text)
            pieces = [part for piece in (rest if continues else [first, *rest]) for part in self._sliced(piece)]
            spelled = [(first, self._spell(first))] if continues else []
            return [*spelled, *((piece, self._cache.get(piece)) for piece in pieces)]

        pieces = await offloaded(look_up, size=len(text), tokenised=len(text) * continues)
        new = sum(len(piece) for piece, ids in pieces if ids is None)
        return await offloaded(lambda: self._joined(pieces, most), size=len(text), tokenised=new)

    def _joined(self, pieces: list[Piece], most: int | None) -> "array[int]":
        ids, done, length = array("I"), 0, sum(len(piece) for piece, _ in pieces)
        for batch in _batches(pieces):
            cancellation_point()
            new = self._tokenised({piece for piece, known in batch if known is None})
            for piece, known in batch:
                ids.extend(new[piece] if known is None else known)
                done += len(piece)
            if most is not None and len(ids) > 2 * most:
                raise too_long(f"about {len(ids) * length // done}", most)
        return ids

    def _tokenised(self, pieces: Collection[str]) -> dict[str, Sequence[int]]:
        texts, found = [piece.replace(SEAL, "") for piece in pieces], dict[str, Sequence[int]]()
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        for piece, encoding in zip(pieces, encodings, strict=True):
            ids = self._checked(piece, encoding.ids)
            found[piece] = ids[len(self._lead_ids) :] if piece.startswith(_GOES_ON) else ids
            self._cache.put(piece, found[piece])
        return found

    def _sliced(self, piece: str) -> Iterator[str]:
        """A tokenizer needs some 125 bytes for each character of a piece, so a long one is cut where no token is."""
        start, lead = 0, ""
        for end, _ in self._slice_ends(piece):
            yield lead + piece[start:end]
            start, lead = end, _GOES_ON
        yield lead + piece[start:]

    def _slice_ends(self, piece: str) -> Iterator[tuple[int, bool]]:
        """Each with whether it is clean. With no clean seam in 32 KB, a token may be split in two."""
        end = 0
        while len(piece) - end > 2 * _SLICE:
            cancellation_point()
            seams = (found.start() + 1 for found in islice(_SEAM.finditer(piece, end + _SLICE, end + 2 * _SLICE), 16))
            clean = next(filter(lambda at: self._is_clean(piece, at), seams), None)
            end = clean or end + _SLICE
            straddling = piece.find(SEAL, end - len(SEAL), end + len(SEAL))
            end = end if straddling < 0 else straddling + len(SEAL)
            yield end, end == clean

    def _is_clean(self, piece: str, at: int) -> bool:
        left, right = piece[at - 64 : at], piece[at : at + 64]
        whole, first, second = self._tokenizer.encode_batch_fast(
            [left + right, left, _LEAD + right], add_special_tokens=False
        )
        return bool(whole.ids == first.ids + second.ids[len(self._lead_ids) :])

    def _cut(self, text: str) -> list[str]:
        """The text before the first control token, then each control token with the text after it."""
        pieces, start = [], 0
        for border in self._borders.whole.finditer(text):
            piece = text[start : border.start()]
            pieces.append(piece.rstrip() if self._control[border[0]][1].lstrip else piece)
            start = border.start()
        return [*pieces, text[start:]]

    def _checked(self, piece: str, ids: list[int]) -> list[int]:
        """Any control token but the leading one came from the request, whether sealed or made by a normaliser."""
        border = self._borders.whole.match(piece)
        if self._control_ids.isdisjoint(ids[1:] if border else ids):
            return ids
        if not border:
            lead = self._lead_ids if piece.startswith(_GOES_ON) else []
            return lead + self._spell(piece.removeprefix(_GOES_ON))
        id, token = self._control[border[0]]
        rest = piece[border.end() :]
        return [id, *self._spell(rest.lstrip() if token.rstrip else rest)]

    def _spell(self, text: str) -> list[int]:
        ids = []
        for id in self._ordinary.encode_batch_fast([text.replace(SEAL, "")], add_special_tokens=False)[0].ids:
            # Some vocabularies can merge ordinary pieces into a control token.
            pieces = str(self._tokenizer.id_to_token(id)) if id in self._control_ids else ""
            ids += [each for letter in pieces for each in self._ordinary.encode(letter).ids] or [id]
        return ids


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece[0])) > 4 * _SLICE:
            yield batch
            batch, size = [], 0
    yield batch


def _without_added_tokens(tokenizer: Tokenizer) -> Tokenizer:
    ordinary = Tokenizer(tokenizer.model)
    if tokenizer.normalizer:
        ordinary.normalizer = tokenizer.normalizer
    if splitter := copy.deepcopy(tokenizer.pre_tokenizer):
        # SentencePiece puts a space before a whole text, and what we spell is never a whole text.
        splitter.__setstate__(splitter.__getstate__().replace(b'"prepend_scheme":"first"', b'"prepend_scheme":"never"'))
        ordinary.pre_tokenizer = splitter
    return ordinary
