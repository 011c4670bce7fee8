"""Giving each id of a step the text that it adds, in whole characters."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Protocol

from engine_adapter import PARTIAL_CHARACTER, IncrementalDetokenizer, Step, TokenDecoder, as_utf8
from proxy.prompting.token_table import LONGEST_TOKEN, TokenTable

_USUAL_TOKEN = 4


class Detokenizer(Protocol):
    def texts(self, step: Step) -> list[str]: ...

    def split(self, text: str) -> Sequence[str]:
        """Text that came without ids, token by token as far as that can be told."""

    def flush(self) -> str:
        """Whole characters that were still held when the turn ended."""


class ServerDetokenizer:
    """The server gives a step's text. It is shared out among the ids whose own text we know."""

    def __init__(self, markers: Mapping[int, str], table: TokenTable | None = None) -> None:
        self._markers, self._table = markers, table

    def texts(self, step: Step) -> list[str]:
        if len(step.ids) == 1:
            return [step.text]
        text, known = step.text, self._table.texts if self._table else ()
        texts, start, unplaced = [""] * len(step.ids), 0, list[int]()
        for at, id in enumerate(step.ids):
            own = self._markers.get(id) or (known[id] if id < len(known) else "")
            reach = len(text) if id in self._markers else start + len(unplaced) * LONGEST_TOKEN + len(own)
            if not own or (found := text.find(own, start, reach)) < 0:
                unplaced.append(at)
                continue
            # What lies between two known tokens goes to the first token there.
            texts[unplaced[0] if unplaced else at] = text[start:found]
            texts[at] += own
            start, unplaced = found + len(own), []
        texts[unplaced[0] if unplaced else -1] += text[start:]
        return texts

    def split(self, text: str) -> Sequence[str]:
        if self._table:
            return self._table.split(text)
        # With nothing to go by, a step is one token, unless it is too long to be.
        size = _USUAL_TOKEN if len(text) > LONGEST_TOKEN else LONGEST_TOKEN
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
        really_written = self._tokenizer.encode(text, add_special_tokens=False).ids == self._stream.held
        return text if really_written else text.rstrip(PARTIAL_CHARACTER)
