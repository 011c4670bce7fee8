"""How long a server may be silent. A stream has one timer, which is not reset for each token."""

import asyncio
from dataclasses import dataclass
from time import monotonic

from engine_adapter.wire.fast_path import ChunkFastPath


@dataclass(frozen=True, slots=True)
class Timeouts:
    """How long to wait for a server, in seconds."""

    connect: float = 10
    """For a connection, and for the routes that answer at once: health, metrics and the list of models."""
    first_token: float = 900
    """For the first token. This covers queueing, loading a model and the prefill."""
    stall: float = 300
    """For each later token."""


class Watchdog:
    """Makes the read of `content` raise once `deadline` has passed. Its owner moves the deadline as tokens arrive."""

    __slots__ = ("_content", "_first_deadline", "_timeouts", "_timer", "deadline")

    def __init__(self, content: ChunkFastPath, deadline: float, timeouts: Timeouts) -> None:
        self._content, self._timeouts = content, timeouts
        self.deadline = self._first_deadline = deadline
        self._sleep()

    def cancel(self) -> None:
        self._timer.cancel()

    def _sleep(self) -> None:
        # The owner may move the deadline nearer, but never to less than `stall` from now, so waking by then is enough.
        seconds = min(self.deadline - monotonic(), self._timeouts.stall)
        self._timer = asyncio.get_running_loop().call_later(seconds, self._check)

    def _check(self) -> None:
        if monotonic() < self.deadline:
            self._sleep()
            return
        if self.deadline == self._first_deadline:
            message = f"The upstream sent no token within {self._timeouts.first_token:g} s (--first-token-timeout)."
        else:
            message = f"The upstream stalled: it sent no token for {self._timeouts.stall:g} s (--stall-timeout)."
        self._content.set_exception(TimeoutError(message))
