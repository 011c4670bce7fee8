"""The events that are ready for the client, in the form that it asked for."""

from engine_adapter.contract import Step
from proxy.extensions import Extensions
from proxy.reply import Logprobs, Reasoning, ReplyEvent, Tokens, Usage


class Outbox:
    """Collects one choice's events between two writes."""

    def __init__(self, extensions: Extensions, reports_progress: bool) -> None:
        self.events: list[ReplyEvent] = []
        self.reports_tokens = reports_progress or extensions.return_token_ids
        self._wants_ids, self._wants_reasoning = extensions.return_token_ids, extensions.include_reasoning
        self._streams_reasoning = extensions.stream_reasoning

    def add_tokens(self, step: Step, scored: int, counted: int, usage: Usage) -> None:
        """The logprobs of the step's first `scored` tokens, the ids of its first `counted`, and the usage so far."""
        # Either would spell out reasoning that the client has asked not to get.
        is_hidden = usage.reasoning_tokens > 0 and not self._wants_reasoning
        if step.logprobs and not is_hidden:
            self.events.append(Logprobs(step.logprobs[:scored]))
        if self.reports_tokens:
            self.events.append(Tokens(step.ids[:counted] if self._wants_ids and not is_hidden else (), usage))

    def take(self) -> list[ReplyEvent]:
        events = self.events
        if not self._streams_reasoning and events and isinstance(events[-1], Reasoning):
            return []
        self.events = []
        return events if self._wants_reasoning else [event for event in events if not isinstance(event, Reasoning)]
