"""Giving each id of a step the text that it adds, in whole characters."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Protocol

from engine_adapter.contract import Step
from parsers import Vocabulary
from proxy.json_text import as_utf8
from proxy.prompting.token_table import LONGEST_TOKEN, MOST_HELD, UNFINISHED, TokenTable

if TYPE_CHECKING:
    from tokenizers import Tokenizer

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


class Spellings:
    """A model's tokens as text. One that holds only whole characters is decoded once, and then looked up."""

    def __init__(self, tokenizer: "Tokenizer", vocabulary: Vocabulary) -> None:
        self.tokenizer, self.stop_ids = tokenizer, vocabulary.stop_ids
        self.whole: dict[int, str] = {}
        self.singles: set[str] = set()
        # A decoder may drop the space at the start of a text, so nothing that we decode starts one.
        self._anchor = tokenizer.encode("a", add_special_tokens=False).ids
        self._skipped = len(tokenizer.decode(self._anchor))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode([*self._anchor, *ids], skip_special_tokens=False)[self._skipped :])


class LocalDetokenizer:
    def __init__(self, spellings: Spellings) -> None:
        self._spellings, self._whole = spellings, spellings.whole
        self._held: list[int] = []

    def texts(self, step: Step) -> list[str]:
        texts = []
        for id in step.ids:
            text = None if self._held else self._whole.get(id)
            texts.append(self._decode(id) if text is None else text)
        return texts

    def split(self, text: str) -> Sequence[str]:
        spellings = self._spellings
        if text in spellings.singles:
            return (text,)
        ends = [end for _, end in spellings.tokenizer.encode(as_utf8(text), add_special_tokens=False).offsets]
        if len(ends) == 1:
            spellings.singles.add(text)
        return [text[start:end] for start, end in pairwise([0, *ends[:-1], len(text)])]

    def flush(self) -> str:
        text = self._spellings.decode(self._held)
        really_written = self._spellings.tokenizer.encode(text, add_special_tokens=False).ids == self._held
        return text if really_written else text.rstrip(UNFINISHED)

    def _decode(self, id: int) -> str:
        if id in self._spellings.stop_ids:
            return ""
        self._held.append(id)
        text = self._spellings.decode(self._held)
        if text.endswith(UNFINISHED) and len(self._held) < MOST_HELD:
            return ""
        if len(self._held) == 1 and UNFINISHED not in text:
            self._whole[id] = text
        self._held = []
        return text
