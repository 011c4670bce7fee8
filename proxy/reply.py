"""The one event stream that every dialect translates out of.

For each choice: any mix of reasoning, content and calls, then `Finished`. Nothing comes between a call's
`CallBegan` and its `CallEnded` but its own `Arguments`. A failure is an `ApiError`, raised in place of the rest.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from engine_adapter import Logprob, ReplyInfo
from parsers import Arguments, Content, Reasoning
from proxy.request import ToolCall

__all__ = ["Arguments", "Content", "Reasoning"]

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(slots=True)
class CallBegan:
    """The start of a call."""

    id: str
    name: str
    arguments: str
    """Complete for a call that was held. Empty under `--stream-arguments`, where `Arguments` events follow."""


@dataclass(slots=True)
class CallEnded:
    """The end of a call, with the whole call."""

    call: ToolCall


@dataclass(slots=True)
class Logprobs:
    """The log-probabilities of the tokens generated since the last such event."""

    tokens: Sequence[Logprob]


@dataclass(slots=True)
class Usage:
    """The token counts of one choice. Every choice reports the same prompt."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0


@dataclass(slots=True)
class TokenReport:
    """The token ids since the last such event, and the usage so far. Sent only if the client asks for either."""

    ids: Sequence[int]
    usage: Usage


@dataclass(slots=True)
class Finished:
    """The last event of a choice."""

    reason: FinishReason
    usage: Usage
    stop_string: str | None = None
    cut_off_by: str | None = None
    """The server's own finish reason, where `length` stands for another cause, such as `content_filter`."""
    reply_info: ReplyInfo = field(default_factory=ReplyInfo, compare=False)


ReplyEvent = Content | Reasoning | CallBegan | Arguments | CallEnded | Logprobs | TokenReport | Finished

Emit = Callable[[int, list[ReplyEvent]], Awaitable[None]]
"""Takes a choice's index and its next events. Awaiting it is what holds a fast engine to a slow client's pace."""


@dataclass(slots=True)
class RawGeneration:
    """One generation, as the parser saw it. Kept only when captures are on."""

    prompt: str
    pieces: list[str] = field(default_factory=list)
    """The raw output, token by token where the engine shows tokens. Text that we wrote for the model is included."""
    finish: str | None = None
    markers: list[str] = field(default_factory=list)
    """The markers that are single tokens. Spread over several pieces, such a marker is only text."""
    reads_bare_json: bool = True


@dataclass(slots=True)
class Report:
    """What happened to one choice, for logs, metrics and captures. Filled in as the turn runs."""

    usage: Usage = field(default_factory=Usage)
    reply_info: ReplyInfo = field(default_factory=ReplyInfo)
    first_token_at: float | None = None
    """On the clock of `time.monotonic`."""
    finish: FinishReason | None = None
    repairs: Counter[str] = field(default_factory=Counter)
    """Calls that the parser mended, by kind. Each counter's keys become metric labels, so they are a fixed set."""
    dropped: Counter[str] = field(default_factory=Counter)
    """Output that the client did not get, by kind."""
    recoveries: Counter[str] = field(default_factory=Counter)
    """Retries, by cause."""
    leak: str | None = None
    """The kind of markup that reached the content, if any did."""
    generations: list[RawGeneration] = field(default_factory=list)
    events: list[ReplyEvent] = field(default_factory=list)
    """What the client was sent. Like `generations`, kept only when captures are on."""
