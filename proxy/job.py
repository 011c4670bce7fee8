"""A prepared request. Each of its choices is a turn of its own, and one that fails stops the rest."""

import asyncio

from engine_adapter import ReplyInfo
from proxy.reply import Emit, ReplyEvent, Report
from proxy.turns.mode import Mode
from proxy.turns.turn import Turn


class Job:
    """A request that is ready to generate. The server runs it, and reads its reports for logs and metrics."""

    def __init__(self, mode: Mode) -> None:
        self._mode = mode
        self._context = context = mode.context
        self.model = context.settings.name or context.model.card.reply_name or context.model.card.id
        """The name for the reply."""
        self.base_model = context.settings.name or context.model.base_name
        """The name for metrics, which no client can invent."""
        self.format, self.tools = context.model.format, context.policy.tools
        self.settings = context.settings
        self.prompt_tokens = mode.prompt_tokens
        self.reports = [Report() for _ in range(context.request.n)]
        mode.attach_reply_infos([report.reply_info for report in self.reports])

    @property
    def reply_info(self) -> ReplyInfo:
        """The headers and fields of the reply as a whole, from the first choice that the server has accepted."""
        return next(
            (report.reply_info for report in self.reports if report.reply_info.headers), self.reports[0].reply_info
        )

    @property
    def reply_id(self) -> str | None:
        """The server's id for the reply, if the client named the request. The server derives one from that name."""
        context = self._context
        is_named = context.extensions.request_id or context.extensions.rid or "x-request-id" in context.headers
        return self.reply_info.id if is_named else None

    @property
    def reasoning_key(self) -> str:
        """The Chat field for reasoning: the operator's, or else the one that the server used or usually uses."""
        usual = self._context.model.card.reasoning_key
        used = next(filter(None, (report.reply_info.reasoning_keys for report in self.reports)), [usual])
        return self.settings.reasoning_key or (usual if usual in used else min(used))

    async def run(self, emit: Emit) -> None:
        """`emit` is first called once the engine has accepted the request. Cancelling this cancels the generation."""

        async def emit_and_record(index: int, events: list[ReplyEvent]) -> None:
            self.reports[index].events += events
            await emit(index, events)

        # In a task of its own, a turn is resumed for each token without passing through the handler's frames.
        try:
            async with asyncio.TaskGroup() as group:
                for index, report in enumerate(self.reports):
                    sink = emit_and_record if self.settings.capture else emit
                    group.create_task(Turn(self._mode, index, report, sink).run())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
