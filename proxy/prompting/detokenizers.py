"""Working out the text of each token in a step, so that the session can read a step token by token."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Protocol

from engine_adapter import PARTIAL_CHARACTER, IncrementalDetokenizer, Step, TokenDecoder, as_utf8
from proxy.prompting.token_table import MAX_TOKEN_CHARACTERS, TokenTable

_USUAL_TOKEN_CHARACTERS = 4
"""The length that is assumed for a token when a long text must be split with no vocabulary."""


class Detokenizer(Protocol):
    """Splits the steps of one generation into tokens."""

    def texts(self, step: Step) -> list[str]:
        """The text that each of the step's ids adds, in whole characters."""

    def split(self, text: str) -> Sequence[str]:
        """Split text that came without ids into its tokens, as far as they can be told."""

    def flush(self) -> str:
        """The whole characters that were still held when the generation ended."""


class ServerDetokenizer:
    """Has no tokenizer. It divides the text that the server sent among the ids, by finding those that it knows."""

    def __init__(self, markers: Mapping[int, str], table: TokenTable | None = None) -> None:
        self._markers, self._table = markers, table

    def texts(self, step: Step) -> list[str]:
        if len(step.ids) == 1:
            return [step.text]
        text = step.text
        known = self._table.texts if self._table else ()
        texts = [""] * len(step.ids)
        start = 0
        unplaced: list[int] = []  # The positions of the ids, since the last known one, whose text was not found.
        for at, id in enumerate(step.ids):
            own = self._markers.get(id) or (known[id] if id < len(known) else "")
            reach = len(text) if id in self._markers else start + len(unplaced) * MAX_TOKEN_CHARACTERS + len(own)
            if not own or (found := text.find(own, start, reach)) < 0:
                unplaced.append(at)
                continue
            # The text between two known tokens all goes to the first token between them.
            texts[unplaced[0] if unplaced else at] = text[start:found]
            texts[at] += own
            start, unplaced = found + len(own), []
        texts[unplaced[0] if unplaced else -1] += text[start:]
        return texts

    def split(self, text: str) -> Sequence[str]:
        if self._table:
            return self._table.split(text)
        # With no vocabulary, take the text for one token, unless it is too long to be one.
        size = _USUAL_TOKEN_CHARACTERS if len(text) > MAX_TOKEN_CHARACTERS else MAX_TOKEN_CHARACTERS
        return [text[at : at + size] for at in range(0, len(text), size)]

    def flush(self) -> str:
        return ""


class LocalDetokenizer:
    """Decodes ids with the model's own tokenizer, and so does not depend on the server's text."""

    def __init__(self, decoder: TokenDecoder, stop_ids: Collection[int], single_tokens: set[str]) -> None:
        """`single_tokens` caches the texts that are known to be one token. A model's streams share it."""
        self._tokenizer, self._stop_ids, self._single_tokens = decoder.tokenizer, stop_ids, single_tokens
        self._stream = IncrementalDetokenizer(decoder)

    def texts(self, step: Step) -> list[str]:
        texts = []
        for id in step.ids:
            texts.append("" if id in self._stop_ids else self._stream.add(id))
        return texts

    def split(self, text: str) -> Sequence[str]:
        if text in self._single_tokens:
            return (text,)
        ends = [end for _, end in self._tokenizer.encode(as_utf8(text), add_special_tokens=False).offsets]
        if len(ends) == 1:
            self._single_tokens.add(text)
        return [text[start:end] for start, end in pairwise([0, *ends[:-1], len(text)])]

    def flush(self) -> str:
        text = self._stream.held_text()
        # The model may have written U+FFFD itself. Otherwise it stands for a character that was cut off.
        really_written = self._tokenizer.encode(text, add_special_tokens=False).ids == self._stream.held
        return text if really_written else text.rstrip(PARTIAL_CHARACTER)
