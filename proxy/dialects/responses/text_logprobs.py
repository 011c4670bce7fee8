"""Finding the log-probabilities that belong to each piece of a message's text.

Responses wants them only for that text. A turn reports them for every token, and may do so before it sends the text.
So each piece of text is looked up by its bytes among the tokens that are still unmatched. If those do not spell it, as
when a server gives no bytes for half of a character, the piece gets all of them.
"""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate

from engine_adapter import Json, Logprob
from proxy.dialects.writer import bytes_of_token, openai_logprob
from proxy.reply import CallEnded, Content, Logprobs, Reasoning, ReplyEvent


@dataclass(slots=True)
class TextWithLogprobs:
    """A piece of a message's text, with the log-probabilities of its tokens."""

    text: str
    logprobs: list[Json]


class LogprobMatcher:
    """Matches the tokens of one reply to its text."""

    def __init__(self) -> None:
        self._unmatched: list[Logprob] = []

    def attach(self, events: list[ReplyEvent]) -> list[ReplyEvent | TextWithLogprobs]:
        """The same events, without `Logprobs`, and with `TextWithLogprobs` in place of each `Content`."""
        result: list[ReplyEvent | TextWithLogprobs] = []
        step: list[ReplyEvent] = []
        # A step's `Logprobs` come after its other events. The empty one ends a last step that has none.
        for event in [*events, Logprobs(())]:
            if isinstance(event, Logprobs):
                self._unmatched += event.tokens
                result += [self._attach_to(each, len(event.tokens)) for each in step]
                step = []
            else:
                step.append(event)
        return result

    def _attach_to(self, event: ReplyEvent, tokens_in_step: int) -> ReplyEvent | TextWithLogprobs:
        """Use up the event's tokens. Any tokens before them were markup or a call, and are dropped."""
        unmatched = self._unmatched
        if isinstance(event, Content):
            first, end = _find_tokens(event.text, unmatched) or (0, len(unmatched))
            self._unmatched = unmatched[end:]
            return TextWithLogprobs(event.text, [openai_logprob(token) for token in unmatched[first:end]])
        if isinstance(event, Reasoning) and (span := _find_tokens(event.text, unmatched)):
            del unmatched[: span[1]]
        elif isinstance(event, Reasoning | CallEnded):
            # We cannot tell where this event ends. Only this step's tokens can belong to what follows it.
            del unmatched[: max(len(unmatched) - tokens_in_step, 0)]
        return event


def _find_tokens(text: str, tokens: list[Logprob]) -> tuple[int, int] | None:
    """The start and end of the first run of tokens that spells the text. The run may begin with extra white space."""
    wanted = text.encode(errors="replace")
    pieces = [bytes_of_token(token) for token in tokens]
    spelled = b"".join(pieces)
    starts = [0, *accumulate(map(len, pieces))]
    for first, piece in enumerate(pieces):
        # The text may start after the token's leading white space, but no later than at its last byte.
        blank = len(piece[:-1]) - len(piece[:-1].lstrip())
        if (found := spelled.find(wanted, starts[first], starts[first] + blank + len(wanted))) >= 0:
            return first, bisect_left(starts, found + len(wanted), first)
    return None
