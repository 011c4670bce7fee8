"""Tokenising with the model's own tokenizer.

A prompt is cut into pieces at its control tokens, where the tokenizer itself would cut it, and each piece's ids are
cached. A very long piece is cut again, into slices.
"""

import json
import re
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice

from tokenizers import Tokenizer
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import PreTokenizer

from engine_adapter import Headers, Json, TokenDecoder
from parsers import MarkerSet, Vocabulary
from proxy.errors import too_long
from proxy.offload import cancellation_point, offloaded
from proxy.prompting.codec import Codec, EncodedPrompt, IdCache, PackedPrompt, without_html_lookalikes
from proxy.prompting.detokenizers import Detokenizer, LocalDetokenizer
from proxy.prompting.shield import SEAL, shield_against

_SLICE_CHARACTERS = 32 * 1024
_SEAM = re.compile(r"\n[^\W\d]|[a-z] [a-z]|[a-z][,\"]")
"""Places where a token is likely to end. The cut goes after the first character of a match."""
_MAX_SEAMS_TRIED = 16
_LEAD = "0"
"""Put before a slice and dropped from its ids, so that the tokenizer does not take it for the start of a text."""
_LATER_SLICE = SEAL + _LEAD
"""Starts each slice of a piece but the first. The seal tells it from a `_LEAD` in the request's own text."""

PromptPiece = tuple[str, Sequence[int] | None]
"""Part of a prompt, with its ids if they are known."""


class LocalCodec(Codec):
    """The codec for a model whose files we can read."""

    has_tokenizer = True

    def __init__(
        self, tokenizer: Tokenizer, markers: Collection[str], template: str, stop_ids: Collection[int]
    ) -> None:
        """An added token is a control token if it is special, is part of a marker, or occurs in `template`."""
        added = {
            id: token for id, token in tokenizer.get_added_tokens_decoder().items() if token.content.strip(" \t\r\n▁")
        }
        in_markers = {
            id: token.content for id, token in added.items() if any(token.content in text for text in markers)
        }
        special = {id for id, token in added.items() if token.special}
        control = {
            id: token for id, token in added.items() if id in special or id in in_markers or token.content in template
        }
        other_special = frozenset(special - in_markers.keys() if markers else ())
        self.vocabulary = Vocabulary(in_markers, frozenset(stop_ids), other_special)
        self.control_texts = without_html_lookalikes(added[id].content for id in self.vocabulary.control_ids)
        self._tokenizer = tokenizer
        self._ordinary = _without_added_tokens(tokenizer)
        self._control = {token.content: (id, token) for id, token in control.items()}
        self._control_ids = frozenset(control)
        self._control_search = MarkerSet(self._control)
        self._lead_ids = tokenizer.encode(_LEAD, add_special_tokens=False).ids
        self._decoder = TokenDecoder(tokenizer)
        self._single_tokens: set[str] = set()
        self._cache = IdCache()
        super().__init__(shield_against(self._control))

    async def encode(
        self, text: str, headers: Headers, continues: bool = False, max_tokens: int | None = None
    ) -> list[int]:
        return (await self._encode(text, continues, max_tokens)).tolist()

    async def pack(self, text: str, headers: Headers, max_tokens: int | None = None) -> PackedPrompt:
        return await self._encode(text, False, max_tokens)

    async def may_split_a_token(self, text: str) -> bool:
        def has_a_forced_cut() -> bool:
            return not all(is_clean for piece in self._cut(text) for _, is_clean in self._slice_ends(piece))

        return len(text) > 2 * _SLICE_CHARACTERS and await offloaded(has_a_forced_cut, size=len(text))

    async def decode(self, tokens: EncodedPrompt, headers: Headers) -> str:
        assert not isinstance(tokens, str)
        # The batch call releases the interpreter's lock.
        return str(
            (await offloaded(lambda: self._tokenizer.decode_batch([tokens], False), chars_to_tokenize=len(tokens)))[0]
        )

    def detokenizer(self) -> Detokenizer:
        return LocalDetokenizer(self._decoder, self.vocabulary.stop_ids, self._single_tokens)

    async def _encode(self, text: str, continues: bool, max_tokens: int | None) -> "array[int]":
        """Most of an agent's prompt is cached, so only the size of the rest decides whether a thread is needed."""

        def look_up() -> list[PromptPiece]:
            first, *rest = self._cut(text)
            pieces = [part for piece in (rest if continues else [first, *rest]) for part in self._slices(piece)]
            spelled = [(first, self._spell(first))] if continues else []
            return [*spelled, *((piece, self._cache.get(piece)) for piece in pieces)]

        pieces = await offloaded(look_up, size=len(text), chars_to_tokenize=len(text) if continues else 0)
        new = sum(len(piece) for piece, ids in pieces if ids is None)
        return await offloaded(lambda: self._all_ids(pieces, max_tokens), size=len(text), chars_to_tokenize=new)

    def _all_ids(self, pieces: list[PromptPiece], max_tokens: int | None) -> "array[int]":
        """All the pieces' ids. New pieces are tokenised in batches, so that a huge prompt can be refused early."""
        ids = array("I")
        done, length = 0, sum(len(piece) for piece, _ in pieces)  # In characters.
        for batch in _batches(pieces):
            cancellation_point()
            new = self._tokenise({piece for piece, known in batch if known is None})
            for piece, known in batch:
                ids.extend(new[piece] if known is None else known)
                done += len(piece)
            if max_tokens is not None and len(ids) > 2 * max_tokens:
                raise too_long(f"about {len(ids) * length // done}", max_tokens)
        return ids

    def _tokenise(self, pieces: Collection[str]) -> dict[str, Sequence[int]]:
        """Tokenise these pieces, and cache their ids."""
        texts = [piece.replace(SEAL, "") for piece in pieces]
        found: dict[str, Sequence[int]] = {}
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        for piece, encoding in zip(pieces, encodings, strict=True):
            ids = self._without_forged_tokens(piece, encoding.ids)
            found[piece] = ids[len(self._lead_ids) :] if piece.startswith(_LATER_SLICE) else ids
            self._cache.put(piece, found[piece])
        return found

    def _slices(self, piece: str) -> Iterator[str]:
        """Cut a long piece into slices, since a tokenizer needs about 125 bytes of memory for each character."""
        start, lead = 0, ""
        for end, _ in self._slice_ends(piece):
            yield lead + piece[start:end]
            start, lead = end, _LATER_SLICE
        yield lead + piece[start:]

    def _slice_ends(self, piece: str) -> Iterator[tuple[int, bool]]:
        """Where each slice but the last ends, and whether that cut is clean, which means that it splits no token.

        A slice with no clean cut in reach is cut at its full length anyway. No cut falls inside a seal.
        """
        end = 0
        while len(piece) - end > 2 * _SLICE_CHARACTERS:
            cancellation_point()
            matches = islice(
                _SEAM.finditer(piece, end + _SLICE_CHARACTERS, end + 2 * _SLICE_CHARACTERS), _MAX_SEAMS_TRIED
            )
            seams = (found.start() + 1 for found in matches)
            clean = next(filter(lambda at: self._is_clean(piece, at), seams), None)
            end = clean or end + _SLICE_CHARACTERS
            straddling = piece.find(SEAL, end - len(SEAL), end + len(SEAL))
            end = end if straddling < 0 else straddling + len(SEAL)
            yield end, end == clean

    def _is_clean(self, piece: str, at: int) -> bool:
        """Whether the text around this position gives the same ids cut as it does whole."""
        left, right = piece[at - 64 : at], piece[at : at + 64]
        whole, first, second = self._tokenizer.encode_batch_fast(
            [left + right, left, _LEAD + right], add_special_tokens=False
        )
        return bool(whole.ids == first.ids + second.ids[len(self._lead_ids) :])

    def _cut(self, text: str) -> list[str]:
        """The text before the first control token, then each control token with the text after it."""
        pieces, start = [], 0
        for border in self._control_search.whole.finditer(text):
            piece = text[start : border.start()]
            pieces.append(piece.rstrip() if self._control[border[0]][1].lstrip else piece)
            start = border.start()
        return [*pieces, text[start:]]

    def _without_forged_tokens(self, piece: str, ids: list[int]) -> list[int]:
        """The piece's ids, spelled again in ordinary tokens if they have a control token past the leading one.

        Such a token came from the request: either it was sealed, or the tokenizer's normaliser made it out of other
        characters.
        """
        border = self._control_search.whole.match(piece)
        if self._control_ids.isdisjoint(ids[1:] if border else ids):
            return ids
        if not border:
            lead = self._lead_ids if piece.startswith(_LATER_SLICE) else []
            return lead + self._spell(piece.removeprefix(_LATER_SLICE))
        id, token = self._control[border[0]]
        rest = piece[border.end() :]
        return [id, *self._spell(rest.lstrip() if token.rstrip else rest)]

    def _spell(self, text: str) -> list[int]:
        """The ids of this text in ordinary tokens only."""
        ids = []
        for id in self._ordinary.encode_batch_fast([text.replace(SEAL, "")], add_special_tokens=False)[0].ids:
            # Some vocabularies can merge ordinary tokens into a control token, which is then spelled letter by letter.
            letters = str(self._tokenizer.id_to_token(id)) if id in self._control_ids else ""
            ids += [each for letter in letters for each in self._ordinary.encode(letter).ids] or [id]
        return ids


def _batches(pieces: Iterable[PromptPiece]) -> Iterator[list[PromptPiece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece[0])) > 4 * _SLICE_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _without_added_tokens(tokenizer: Tokenizer) -> Tokenizer:
    """The same tokenizer, except that it knows no added token and puts no space before a text."""
    ordinary = Tokenizer(tokenizer.model)
    if tokenizer.normalizer:
        ordinary.normalizer = tokenizer.normalizer
    if tokenizer.pre_tokenizer:
        ordinary.pre_tokenizer = _without_leading_space(tokenizer.pre_tokenizer)
    return ordinary


def _without_leading_space(pre_tokenizer: PreTokenizer) -> PreTokenizer:
    """SentencePiece puts a space before a whole text, and what we spell is never a whole text.

    The edit is made in the format of `tokenizer.json`, since attributes cannot reach into a nested `Sequence`.
    """

    def edit(part: Json) -> Json:
        is_first_only = part.get("type") == "Metaspace" and part["prepend_scheme"] == "first"
        return part | {"prepend_scheme": "never"} if is_first_only else part

    holder = Tokenizer(BPE())
    holder.pre_tokenizer = pre_tokenizer
    edited = json.dumps(json.loads(holder.to_str(), object_hook=edit))
    result: PreTokenizer = Tokenizer.from_str(edited).pre_tokenizer
    return result
