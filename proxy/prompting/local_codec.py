"""Tokenising with the model's own files.

A prompt is cut at its control tokens, as the tokenizer itself would cut it, and each piece's ids are remembered. An
agent's next turn then costs only what is new in it.
"""

import copy
import threading
from array import array
from collections import OrderedDict
from collections.abc import Collection

from tokenizers import Tokenizer

from engine_adapter.contract import Headers
from parsers import Vocabulary
from parsers.tape import Markers
from proxy.body import without_stalling
from proxy.prompting.codec import Codec, Tokens, Visit
from proxy.prompting.detokenizers import Detokenizer, LocalDetokenizer, Spellings
from proxy.prompting.shield import SEAL, Shield, shield_against

CACHED_CHARACTERS = 16_000_000
_COST_OF_A_CHARACTER = 16
"""Tokenising a character takes as long as parsing this many bytes of JSON."""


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
        self._tokenizer, self._ordinary = tokenizer, _without_added_tokens(tokenizer)
        self._control = {token.content: (id, token) for id, token in control.items()}
        self._control_ids = frozenset(control)
        self._borders, self._shield = Markers(self._control), shield_against(self._control)
        self._spellings = Spellings(tokenizer, self.vocabulary)
        self._cache: OrderedDict[str, array[int]] = OrderedDict()
        self._cached_characters = 0
        self._lock = threading.Lock()

    async def shield_for(self, visit: Visit, headers: Headers) -> Shield:
        return self._shield

    async def encode(self, text: str, headers: Headers, continues: bool = False) -> list[int]:
        return await without_stalling(len(text) * _COST_OF_A_CHARACTER, lambda: self._encode(text, continues))

    async def decode(self, tokens: Tokens, headers: Headers) -> str:
        assert not isinstance(tokens, str)
        size = len(tokens) * _COST_OF_A_CHARACTER
        # The batch call releases the interpreter's lock.
        return str((await without_stalling(size, lambda: self._tokenizer.decode_batch([tokens], False)))[0])

    def detokenizer(self) -> Detokenizer:
        return LocalDetokenizer(self._spellings)

    def _encode(self, text: str, continues: bool) -> list[int]:
        pieces = self._cut(text)
        with self._lock:
            known = {piece: self._cache[piece] for piece in pieces if piece in self._cache}
        new = [piece for piece in dict.fromkeys(pieces) if piece not in known]
        encodings = self._tokenizer.encode_batch_fast(
            [piece.replace(SEAL, "") for piece in new], add_special_tokens=False
        )
        for piece, encoding in zip(new, encodings, strict=True):
            known[piece] = array("I", self._checked(piece, encoding.ids))
        self._remember(known)
        ids = self._spell(pieces[0]) if continues else known[pieces[0]].tolist()
        for piece in pieces[1:]:
            ids += known[piece]
        return ids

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
            return self._spell(piece)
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

    def _remember(self, pieces: dict[str, "array[int]"]) -> None:
        with self._lock:
            for piece, ids in pieces.items():
                if piece not in self._cache:
                    self._cache[piece] = ids
                    self._cached_characters += len(piece) + 64
                self._cache.move_to_end(piece)
            while self._cached_characters > CACHED_CHARACTERS:
                self._cached_characters -= len(self._cache.popitem(last=False)[0]) + 64


def _without_added_tokens(tokenizer: Tokenizer) -> Tokenizer:
    ordinary = Tokenizer(tokenizer.model)
    if tokenizer.normalizer:
        ordinary.normalizer = tokenizer.normalizer
    if splitter := copy.deepcopy(tokenizer.pre_tokenizer):
        # SentencePiece puts a space before a whole text, and what we spell is never a whole text.
        splitter.__setstate__(splitter.__getstate__().replace(b'"prepend_scheme":"first"', b'"prepend_scheme":"never"'))
        ordinary.pre_tokenizer = splitter
    return ordinary
