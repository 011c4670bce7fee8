"""What every dialect's writer does: turn reply events into bytes for a stream, or into one JSON object."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from engine_adapter import Json, ReplyInfo
from proxy.errors import ApiError, TurnFailure
from proxy.reply import Arguments, Content, Reasoning, ReplyEvent
from proxy.request import Request


class Served(Protocol):
    """What a writer needs to know of the prepared job."""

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
        """Runs for every token, so text goes out between bytes that were put together beforehand."""

    @abstractmethod
    def keep_alive(self) -> bytes: ...

    @abstractmethod
    async def end(self, error: ApiError | None) -> bytes: ...

    @abstractmethod
    async def whole(self, choices: list[list[ReplyEvent]]) -> Json:
        """The unstreamed reply."""

    async def failed(self, choices: list[list[ReplyEvent]], failure: TurnFailure) -> Json:
        """The unstreamed reply of a failed turn, in a dialect that does not make it an HTTP error."""
        raise failure


class Translation(NamedTuple):
    request: Request
    make_writer: Callable[[Served], Writer]


def joined(events: list[ReplyEvent]) -> list[ReplyEvent]:
    """The same events, with each run of text as one."""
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
