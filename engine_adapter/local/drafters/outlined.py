"""Drafts the fixed text of a request's outline, and the short values in between from the prompt.

A draft runs to the start of the next value, whose first token the bonus row gives. So most values take one step.
"""

from itertools import takewhile

from engine_adapter.local.drafters.drafter import Drafter
from engine_adapter.local.drafters.values import rest_of
from engine_adapter.local.outline import FREE_KEPT, Cursor, Outline
from engine_adapter.local.sequence import Sequence
from engine_adapter.local.vocabulary import Vocabulary

LONGEST_LABEL = 12
"""So many free characters may stand before a required part, as an id does. After more, the output has strayed."""
SURE_START = 3
"""So many characters of a fixed text are no accident, whatever came before them."""
SOURCE_TOKENS, SOURCE_CHARACTERS = 4096, 16384
"""Values are looked for this far back."""
MOST_MOVES = 16
"""Of fixed texts in one guess, since an outline may go round without ever reaching a value."""
LONGEST_GUESS = 1024
"""In characters. A guess is encoded in every step, and a draft takes only its first few tokens."""
OVERLAP = 4
"""Text is decoded and encoded after this many tokens, so that it is spelled as it is in running text."""


class Outlined(Drafter):
    """The drafter for sequences that have an outline."""

    name = "outline"
    prior = 0.9

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._transcripts: dict[Sequence, _Transcript] = {}

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        drafts = {}
        for sequence, count in wanted.items():
            if outline := sequence.settings.outline:
                if sequence not in self._transcripts:
                    self._transcripts[sequence] = _Transcript(sequence, outline, self._vocabulary)
                drafts[sequence] = self._transcripts[sequence].continuation()[:count]
        return drafts

    def forget(self, sequence: Sequence) -> None:
        self._transcripts.pop(sequence, None)


class _Transcript:
    """One sequence as text, and how far its output has come in the outline."""

    def __init__(self, sequence: Sequence, outline: Outline, vocabulary: Vocabulary) -> None:
        self._tokens, self._vocabulary, self._cursor = sequence.tokens, vocabulary, Cursor(outline)
        self._read = sequence.prompt_length
        self._text = self._decode(self._read - SOURCE_TOKENS, self._read)

    def continuation(self) -> list[int]:
        recent = self._decode(self._read - OVERLAP, len(self._tokens))
        if recent.endswith("\ufffd"):  # The rest of a character is still to come.
            return []
        new = recent[len(self._decode(self._read - OVERLAP, self._read)) :]
        self._read, self._text = len(self._tokens), (self._text + new)[-SOURCE_CHARACTERS:]
        self._cursor.read(new)
        if not (guessed := guess(self._cursor, self._text)):
            return []
        before, both = self._encode(recent), self._encode(recent + guessed)
        # Had the model meant to go on like this, it would have chosen another last token.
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


def guess(cursor: Cursor, text: str) -> str:
    """What is likely to follow `text`, which the cursor has read, up to the next value or choice."""
    position, free, pending = cursor.position, cursor.free, cursor.pending
    # Prose and long values are left to the other drafters.
    longest = FREE_KEPT - 1 if position.in_value else LONGEST_LABEL if position.frames[-1].missing else 0
    if len(free) > longest and len(pending) < SURE_START:
        return ""
    guessed = ""
    if position.in_value and free and not pending:
        guessed = rest_of(free, text[: -len(free)])
    elif position.is_open_ended and not pending:
        return ""
    for _ in range(MOST_MOVES):
        fixed = position.likeliest(pending)
        guessed += fixed[len(pending) :]
        if fixed not in position.moves or (position := position.after(fixed)).is_open_ended:
            break
        pending = ""
    return guessed[:LONGEST_GUESS]
