"""A prepared request. Each of its choices is a turn of its own, and one that fails stops the rest."""

import asyncio

from engine_adapter import ReplyInfo
from proxy.reply import Emit, ReplyEvent, Report
from proxy.turns.source import Source
from proxy.turns.turn import Turn


class Job:
    def __init__(self, source: Source) -> None:
        self._source = source
        self.model = source.settings.name or source.model.card.reply_name or source.model.card.id
        self.base_model = source.settings.name or source.model.base_name
        self.format, self.tools = source.model.format, source.policy.tools
        self.prompt_tokens = source.prompt_tokens
        self.reports = [Report() for _ in range(source.request.n)]
        source.attach_reply_infos([report.reply_info for report in self.reports])

    @property
    def reply_info(self) -> ReplyInfo:
        """What the server has said of the reply as a whole, with the first choice that it has accepted."""
        return next(
            (report.reply_info for report in self.reports if report.reply_info.headers), self.reports[0].reply_info
        )

    @property
    def reply_id(self) -> str | None:
        """The server's, where it makes one from the client's own name for the request."""
        source = self._source
        is_named = source.extensions.request_id or source.extensions.rid or "x-request-id" in source.headers
        return self.reply_info.id if is_named else None

    @property
    def reasoning_key(self) -> str:
        usual = self._source.model.card.reasoning_key
        used = next(filter(None, (report.reply_info.reasoning_keys for report in self.reports)), [usual])
        return self._source.settings.reasoning_key or (usual if usual in used else min(used))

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
