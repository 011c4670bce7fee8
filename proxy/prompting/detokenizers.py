"""Giving each id of a step the text that it adds, in whole characters."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Protocol

from engine_adapter.contract import Step
from parsers import Vocabulary
from proxy.json_text import as_utf8

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_UNFINISHED = "\ufffd"
_MOST_HELD = 16


class Detokenizer(Protocol):
    def texts(self, step: Step) -> list[str]: ...

    def split(self, text: str) -> Sequence[str]:
        """Text that came without ids, token by token as far as that can be told."""

    def flush(self) -> str:
        """Whole characters that were still held when the turn ended."""


class MarkerDetokenizer:
    """With no tokenizer, only markers have a known text. What lies between them goes to the first token there."""

    def __init__(self, markers: Mapping[int, str]) -> None:
        self._markers = markers

    def texts(self, step: Step) -> list[str]:
        if len(step.ids) == 1:
            return [step.text]
        rest, texts, first = step.text, [""] * len(step.ids), 0
        for at, id in enumerate(step.ids):
            if id in self._markers:
                before, found, rest = rest.partition(self._markers[id])
                texts[first] += before
                texts[at] += found
                first = min(at + 1, len(texts) - 1)
        texts[first] += rest
        return texts

    def split(self, text: str) -> Sequence[str]:
        return (text,)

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
        return text if really_written else text.rstrip(_UNFINISHED)

    def _decode(self, id: int) -> str:
        if id in self._spellings.stop_ids:
            return ""
        self._held.append(id)
        text = self._spellings.decode(self._held)
        if text.endswith(_UNFINISHED) and len(self._held) < _MOST_HELD:
            return ""
        if len(self._held) == 1 and _UNFINISHED not in text:
            self._whole[id] = text
        self._held = []
        return text
