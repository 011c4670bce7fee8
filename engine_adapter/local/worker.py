"""The one crossing between the event loop and the engine's thread: sequences go one way, and updates the other.

The engine never waits for a reader. A slow reader's backlog is bounded by its request's token limit.
"""

import asyncio
import queue
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from engine_adapter.errors import EngineError
from engine_adapter.local.sequence import Sequence, SequenceUpdate

if TYPE_CHECKING:
    from engine_adapter.local.engine import Engine
    from engine_adapter.local.threads import ThreadGovernor


class Worker:
    """Runs the engine's steps on one thread, and delivers their updates to requests on the event loop."""

    def __init__(self, engine: "Engine", capacity: int, loop: asyncio.AbstractEventLoop) -> None:
        self.metrics = engine.metrics
        self._engine, self._capacity, self._loop = engine, capacity, loop
        self._inbox: queue.SimpleQueue[list[Sequence] | None] = queue.SimpleQueue()
        self._readers: dict[Sequence, asyncio.Queue[SequenceUpdate]] = {}

    def run(self, governor: "ThreadGovernor") -> None:
        """Step on the engine's thread until `stop`. An exception leaves the cache in doubt, so it ends the engine."""
        while True:
            if self._engine.busy and self._inbox.empty():
                governor.adjust()
                if updates := self._engine.step():
                    self._loop.call_soon_threadsafe(self._deliver, updates)
            elif (sequences := self._inbox.get()) is None:
                return
            else:
                if not self._engine.busy:
                    governor.restart_measurement()
                for sequence in sequences:
                    self._engine.add(sequence)

    def stop(self) -> None:
        self._inbox.put(None)

    @contextmanager
    def generate(self, sequences: list[Sequence]) -> Iterator[asyncio.Queue[SequenceUpdate]]:
        """Submit sequences from the event loop. Leaving the block cancels those that have not finished."""
        if len(sequences) > self._capacity:
            raise EngineError(400, f"The engine holds at most {self._capacity} choices.", param="n")
        if len(self._readers) + len(sequences) > self._capacity:
            raise EngineError(503, "The engine's queue is full.", code="overloaded", retry_after="1")
        updates: asyncio.Queue[SequenceUpdate] = asyncio.Queue()
        self._readers.update(dict.fromkeys(sequences, updates))
        self._inbox.put(sequences)
        try:
            yield updates
        finally:
            for sequence in sequences:
                sequence.cancelled = True
                self._readers.pop(sequence, None)

    def fail_all(self, message: str) -> None:
        """End every open request with a 503. Call this on the event loop."""
        self._deliver(
            [SequenceUpdate(sequence, finish="error", error=EngineError(503, message)) for sequence in self._readers]
        )

    def _deliver(self, updates: list[SequenceUpdate]) -> None:
        for update in updates:
            if (reader := self._readers.get(update.sequence)) is not None:
                reader.put_nowait(update)
                if update.finish:
                    del self._readers[update.sequence]
