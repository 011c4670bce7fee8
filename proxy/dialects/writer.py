"""What every dialect's writer does: turn reply events into bytes for a stream, or into one JSON object."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import chain, groupby, repeat
from typing import Any, NamedTuple, Protocol

from engine_adapter import Json, Logprob, ReplyInfo
from proxy.errors import ApiError, TurnFailure
from proxy.reply import Arguments, Content, Reasoning, ReplyEvent
from proxy.request import Request

_MIN_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


class JobInfo(Protocol):
    """The part of `Job` that a writer reads."""

    @property
    def model(self) -> str: ...
    @property
    def reasoning_key(self) -> str: ...
    @property
    def prompt_tokens(self) -> int: ...
    @property
    def reply_info(self) -> ReplyInfo: ...
    @property
    def reply_id(self) -> str | None: ...


class Writer(ABC):
    """Writes one reply. A stream is `start`, any mix of `write` and `keep_alive`, then `end`."""

    @abstractmethod
    def start(self) -> bytes: ...

    @abstractmethod
    def write(self, choice: int, events: list[ReplyEvent]) -> bytes:
        """This runs for every token. So a writer encodes the JSON around a text delta once, and reuses those bytes."""

    @abstractmethod
    def keep_alive(self) -> bytes: ...

    @abstractmethod
    async def end(self, error: ApiError | None) -> bytes: ...

    @abstractmethod
    async def whole(self, choices: list[list[ReplyEvent]]) -> Json:
        """The unstreamed reply, from all the events of each choice."""

    async def failed(self, choices: list[list[ReplyEvent]], failure: TurnFailure) -> Json:
        """The unstreamed reply to a failed turn. By default there is none, and the client gets an HTTP error."""
        raise failure


class TranslatedRequest(NamedTuple):
    """What a dialect makes of a body: the `Request`, and a factory for the writer of its reply."""

    request: Request
    make_writer: Callable[[JobInfo], Writer]


def join_text_events(events: list[ReplyEvent]) -> list[ReplyEvent]:
    """The same events, with each run of text events of one type joined into a single event."""
    result: list[ReplyEvent] = []
    run: Any
    for kind, run in groupby(events, type):
        if kind is Content or kind is Reasoning or kind is Arguments:
            result.append(kind("".join([event.text for event in run])))
        else:
            result += run
    return result


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def openai_logprob(token: Logprob) -> Json:
    """A token's log-probability and those of its alternatives, in the shape that Chat and Responses share."""
    scores = [(token.token, token.logprob), *token.top]
    their_bytes = chain(token.token_bytes, repeat(None))
    own, *top = (_logprob_entry(*score, given) for score, given in zip(scores, their_bytes, strict=False))
    return own | {"top_logprobs": top}


def bytes_of_token(token: Logprob) -> bytes:
    return bytes(_byte_values(token.token, token.token_bytes[0] if token.token_bytes else None))


def _logprob_entry(token: str, logprob: float, given_bytes: list[int] | None) -> Json:
    return {"token": token, "logprob": max(logprob, _MIN_LOGPROB), "bytes": _byte_values(token, given_bytes)}


def _byte_values(token: str, given: list[int] | None) -> list[int]:
    """The bytes that the server gave, or else those of the token's text."""
    return given or list(token.encode(errors="replace"))
