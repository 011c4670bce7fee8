"""A prepared request. Each of its choices is a turn of its own, and one that fails stops the rest."""

import asyncio

from proxy.errors import engine_errors
from proxy.reply import Emit, Report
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
        turns = [Turn(self._source, index, report, emit) for index, report in enumerate(self.reports)]
        with engine_errors():
            if len(turns) == 1:
                return await turns[0].run()
            try:
                async with asyncio.TaskGroup() as group:
                    for turn in turns:
                        group.create_task(turn.run())
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
