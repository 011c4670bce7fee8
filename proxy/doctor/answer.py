"""What a probe looks at in its reply, which is read only for as long as it can tell us something."""

from dataclasses import dataclass, field
from typing import Self

from proxy.audit.reply import Call, Reply
from proxy.doctor.trial import Trial

MOST_CHARACTERS = 500
"""Of text. Reasoning does not count, since a model may need all of the limit for it."""
_MOST_CALLS = 3


@dataclass
class Answer:
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    finish: str | None = None
    rambled: bool = False
    """We left before the end."""
    reasoned: bool = False
    text_events: int = 0
    tokens: int | None = None
    """As the server counts them, if it was asked to."""

    @classmethod
    def of(cls, trial: Trial) -> Self:
        choice, tokens = trial.reply.choice(), trial.reply.completion_tokens
        calls = list(choice.calls.values())[:_MOST_CALLS]  # The next has only begun.
        reasoned, text_events = bool(choice.reasoning), len(choice.text_pieces)
        return cls(choice.text, calls, choice.finish, trial.was_left, reasoned, text_events, tokens)


def rambles(reply: Reply) -> bool:
    choice = reply.choice()
    return len(choice.calls) > _MOST_CALLS or (not choice.calls and len(choice.text) > MOST_CHARACTERS)
