"""Asking a server for several tokens in an event, where no client can tell. An event costs far more than a token."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

UNWATCHED_INTERVAL = 64
"""Tokens in an event of a reply that is not streamed."""
LONGEST_GAP = 0.047
"""Seconds between the events of a stream: 50 ms, less some room for jitter."""
_MOST_TOKENS = 4
"""A larger interval saves little more, and would make long gaps if the engine slowed down in mid-stream."""
_SAMPLES, _FEWEST_SAMPLES, _FRESH_SECONDS = 64, 8, 30.0


class Pacer:
    """Watches how fast one model's tokens come."""

    def __init__(self) -> None:
        self._running = 0
        self._samples: deque[tuple[float, float, int]] = deque(maxlen=_SAMPLES)
        """When each was taken, the seconds that a token took, and how many generations ran."""

    @contextmanager
    def running(self) -> Iterator[None]:
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1

    def observe(self, seconds_a_token: float) -> None:
        if self._running > 1:
            self._samples.append((monotonic(), seconds_a_token, self._running))

    def interval(self, is_streamed: bool) -> int:
        """For a generation that is about to start. A lone stream goes token by token."""
        if not is_streamed:
            return UNWATCHED_INTERVAL
        if not self._running:
            return 1
        # Tokens slow down as the batch grows, so what was seen under a much lighter load says nothing.
        oldest, least_load = monotonic() - _FRESH_SECONDS, self._running // 2
        seen = sorted(seconds for at, seconds, load in self._samples if at > oldest and load >= least_load)
        if len(seen) < _FEWEST_SAMPLES:
            return 1
        slow = seen[len(seen) * 9 // 10]
        return max(count for count in range(1, _MOST_TOKENS + 1) if count == 1 or count * slow < LONGEST_GAP)
