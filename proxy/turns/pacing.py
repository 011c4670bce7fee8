"""Asking a server to send several tokens in each event, where the client would not notice.

An event costs the server and the proxy far more CPU than a token does.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

UNSTREAMED_INTERVAL = 64
"""Tokens in each event, for a reply that the client does not stream."""
MAX_GAP_SECONDS = 0.047
"""The longest wait between two events of a stream: 50 ms, less some room for jitter."""
_MAX_INTERVAL = 4
"""A larger interval saves little more, and would make long gaps if the engine slowed down in mid-stream."""
_SAMPLES, _MIN_SAMPLES, _FRESH_SECONDS = 64, 8, 30.0


class StreamPacer:
    """Measures how fast one model's tokens come, and chooses how many may share an event."""

    def __init__(self) -> None:
        self._running = 0
        self._samples: deque[tuple[float, float, int]] = deque(maxlen=_SAMPLES)
        """Each has its time, the seconds per token, and how many generations were running."""

    @contextmanager
    def running(self) -> Iterator[None]:
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1

    def observe(self, seconds_per_token: float) -> None:
        if self._running > 1:
            self._samples.append((monotonic(), seconds_per_token, self._running))

    def interval(self, is_streamed: bool) -> int:
        """Tokens in each event, for a generation that is about to start. A lone stream goes token by token."""
        if not is_streamed:
            return UNSTREAMED_INTERVAL
        if not self._running:
            return 1
        # Tokens slow down as the batch grows, so what was seen under a much lighter load says nothing.
        oldest, least_load = monotonic() - _FRESH_SECONDS, self._running // 2
        seen = sorted(seconds for at, seconds, load in self._samples if at > oldest and load >= least_load)
        if len(seen) < _MIN_SAMPLES:
            return 1
        slow = seen[len(seen) * 9 // 10]  # The 90th percentile.
        return max(count for count in range(1, _MAX_INTERVAL + 1) if count == 1 or count * slow < MAX_GAP_SECONDS)
