"""A prepared request. Each of its choices is a turn of its own, and one that fails stops the rest."""

import asyncio

from proxy.reply import Emit, ReplyEvent, Report
from proxy.turns.source import Source
from proxy.turns.turn import Turn


class Job:
    def __init__(self, source: Source) -> None:
        self._source = source
        self.model, self.format, self.tools = source.model.card.id, source.model.format, source.policy.tools
        self.reasoning_key = source.settings.reasoning_key or source.model.card.reasoning_key
        self.prompt_tokens = source.prompt_tokens
        self.reports = [Report() for _ in range(source.request.n)]

    async def run(self, emit: Emit) -> None:
        """`emit` is first called once the engine has accepted the request. Cancelling this cancels the generation."""

        async def emit_and_record(index: int, events: list[ReplyEvent]) -> None:
            self.reports[index].events += events
            await emit(index, events)

        # In a task of its own, a turn is resumed for each token without passing through the handler's frames.
        try:
            async with asyncio.TaskGroup() as group:
                for index, report in enumerate(self.reports):
                    sink = emit_and_record if self._source.settings.capture else emit
                    group.create_task(Turn(self._source, index, report, sink).run())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
