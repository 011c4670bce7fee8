"""Drafts the fixed text of a request's outline, and the short values in between from the prompt.

A draft runs to the start of the next value, whose first token the bonus row gives. So most values take one step.
"""

from itertools import takewhile

from engine_adapter.local.constraints.vocabulary import ModelVocabulary
from engine_adapter.local.drafters.base import Drafter
from engine_adapter.local.drafters.outline_cursor import MAX_FREE_CHARACTERS, Outline, OutlineCursor
from engine_adapter.local.drafters.outline_values import complete_value
from engine_adapter.local.sequence import Sequence

MAX_LABEL_CHARACTERS = 12
"""This much free text, such as a call's id, may precede a required part. Longer text is taken for prose."""
CONVINCING_CHARACTERS = 3
"""Once this many characters of a fixed text are written, the rest is drafted whatever came before them."""
SOURCE_TOKENS, SOURCE_CHARACTERS = 4096, 16384
"""Values are looked for in this much of the end of the prompt and output."""
MAX_MOVES_PER_GUESS = 16
"""A guess joins at most this many fixed texts, since an outline may loop without ever reaching a value."""
MAX_GUESS_CHARACTERS = 1024
"""A guess is cut short because it is encoded in every step, and a draft takes only its first few tokens."""
OVERLAP_TOKENS = 4
"""Text is decoded and encoded with this many earlier tokens before it, so that it is spelled as in running text."""


class OutlineDrafter(Drafter):
    """The drafter for sequences that have an outline."""

    name = "outline"
    prior = 0.9

    def __init__(self, vocabulary: ModelVocabulary) -> None:
        self._vocabulary = vocabulary
        self._transcripts: dict[Sequence, _Transcript] = {}

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        drafts = {}
        for sequence, count in wanted.items():
            if outline := sequence.params.outline:
                if sequence not in self._transcripts:
                    self._transcripts[sequence] = _Transcript(sequence, outline, self._vocabulary)
                drafts[sequence] = self._transcripts[sequence].continuation()[:count]
        return drafts

    def forget(self, sequence: Sequence) -> None:
        self._transcripts.pop(sequence, None)


class _Transcript:
    """One sequence as text, and how far its output has come in the outline."""

    def __init__(self, sequence: Sequence, outline: Outline, vocabulary: ModelVocabulary) -> None:
        self._tokens, self._vocabulary, self._cursor = sequence.tokens, vocabulary, OutlineCursor(outline)
        self._read = sequence.prompt_length
        self._text = self._decode(self._read - SOURCE_TOKENS, self._read)

    def continuation(self) -> list[int]:
        """Read the sequence's new tokens, and return the tokens that are likely to follow."""
        recent = self._decode(self._read - OVERLAP_TOKENS, len(self._tokens))
        if recent.endswith("\ufffd"):  # The rest of a character is still to come.
            return []
        new = recent[len(self._decode(self._read - OVERLAP_TOKENS, self._read)) :]
        self._read, self._text = len(self._tokens), (self._text + new)[-SOURCE_CHARACTERS:]
        self._cursor.read(new)
        if not (guessed := guess(self._cursor, self._text)):
            return []
        before, both = self._encode(recent), self._encode(recent + guessed)
        # If the guess would change how the text so far is tokenised, the model did not mean to go on like this.
        if both[: len(before)] != before:
            return []
        return list(takewhile(lambda token: token < self._vocabulary.size, both[len(before) :]))

    def _decode(self, start: int, end: int) -> str:
        ids = self._tokens[max(start, 0) : end].tolist()
        text: str = self._vocabulary.tokenizer.decode(ids, skip_special_tokens=False)
        return text

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self._vocabulary.tokenizer.encode(text, add_special_tokens=False).ids
        return ids


def guess(cursor: OutlineCursor, text: str) -> str:
    """What is likely to follow `text`, which the cursor has read, up to the next value or branch."""
    position, free, pending = cursor.position, cursor.free, cursor.pending
    # Prose and long values are left to the other drafters.
    if position.in_value:
        max_free = MAX_FREE_CHARACTERS - 1
    else:
        max_free = MAX_LABEL_CHARACTERS if position.frames[-1].missing else 0
    if len(free) > max_free and len(pending) < CONVINCING_CHARACTERS:
        return ""
    guessed = ""
    if position.in_value and free and not pending:
        guessed = complete_value(free, text[: -len(free)])
    elif position.is_open_ended and not pending:
        return ""
    for _ in range(MAX_MOVES_PER_GUESS):
        fixed = position.likeliest(pending)
        guessed += fixed[len(pending) :]
        if fixed not in position.moves or (position := position.after(fixed)).is_open_ended:
            break
        pending = ""
    return guessed[:MAX_GUESS_CHARACTERS]
