"""Responses gives log-probabilities for the text of messages alone, while the core reports them for every token.

They also arrive apart from the text, which may have been held back. So each piece of text is looked up among the
tokens that wait, by its bytes. If they do not spell it, as when a server gives no bytes for half of a character, it
gets them all.
"""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate

from engine_adapter import Json, Logprob
from proxy.dialects.logprobs import bytes_of, openai_logprob
from proxy.reply import CallEnded, Content, Logprobs, Reasoning, ReplyEvent


@dataclass(slots=True)
class ScoredText:
    text: str
    logprobs: list[Json]


class Scorer:
    def __init__(self) -> None:
        self._waiting: list[Logprob] = []

    def scored(self, events: list[ReplyEvent]) -> list[ReplyEvent | ScoredText]:
        """The same events, with `ScoredText` for `Content`. A step's `Logprobs` come after its other events."""
        result: list[ReplyEvent | ScoredText] = []
        step: list[ReplyEvent] = []
        for event in [*events, Logprobs(())]:
            if isinstance(event, Logprobs):
                self._waiting += event.tokens
                result += [self._with_tokens(each, len(event.tokens)) for each in step]
                step = []
            else:
                step.append(event)
        return result

    def _with_tokens(self, event: ReplyEvent, in_this_step: int) -> ReplyEvent | ScoredText:
        """Tokens before a text were markup or a call, and are dropped."""
        waiting = self._waiting
        if isinstance(event, Content):
            first, end = _spelling(event.text, waiting) or (0, len(waiting))
            self._waiting = waiting[end:]
            return ScoredText(event.text, [openai_logprob(token) for token in waiting[first:end]])
        if isinstance(event, Reasoning) and (span := _spelling(event.text, waiting)):
            del waiting[: span[1]]
        elif isinstance(event, Reasoning | CallEnded):
            del waiting[: max(len(waiting) - in_this_step, 0)]
        return event


def _spelling(text: str, tokens: list[Logprob]) -> tuple[int, int] | None:
    """The first run of tokens that spells the text. It may begin with white space that the text lacks."""
    wanted, pieces = text.encode(errors="replace"), [bytes_of(token) for token in tokens]
    spelled, starts = b"".join(pieces), [0, *accumulate(map(len, pieces))]
    for first, piece in enumerate(pieces):
        blank = len(piece[:-1]) - len(piece[:-1].lstrip())
        if (found := spelled.find(wanted, starts[first], starts[first] + blank + len(wanted))) >= 0:
            return first, bisect_left(starts, found + len(wanted), first)
    return None
