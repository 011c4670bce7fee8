"""The events that are ready for the client, in the form that it asked for."""

from collections.abc import Iterator

from engine_adapter import Step
from parsers import Between, LeakWatch, Position, position_after
from proxy.reply import Content, Finished, Logprobs, Reasoning, ReplyEvent, TokenReport, Usage
from proxy.turns.mode import RequestContext

_DURING_REASONING = (Reasoning, Logprobs, TokenReport)
"""The events that may come while the model reasons."""


class Outbox:
    """Collects one choice's events between two writes, and hides, holds or inlines reasoning as the client asks."""

    def __init__(self, context: RequestContext, prompt_ending: str) -> None:
        extensions, policy, format = context.extensions, context.policy, context.model.format
        # Neither special tokens nor JSON that looks like a call are a leak if the client asked for them.
        special_tokens = context.model.codec.foreign_tokens if extensions.skip_special_tokens else ()
        self.leaks = LeakWatch(() if policy.answer_validator else policy.tools, special_tokens)
        self.events: list[ReplyEvent] = []
        self.reports_tokens = context.request.reports_progress or extensions.return_token_ids
        self._wants_ids, self._wants_reasoning = extensions.return_token_ids, extensions.include_reasoning
        self._holds_reasoning = not extensions.stream_reasoning
        self._tags = format.reasoning[0] if format.reasoning and extensions.inlines_reasoning else None
        """The tags to put around reasoning, if the client wants it inside the content."""
        prompt_has_opener = self._tags and position_after(format, prompt_ending) is Position.REASONING
        self._opener = self._tags.opener if self._tags and not prompt_has_opener else ""
        self._in_reasoning = False
        self._scanned = 0
        """How many of `events` an earlier `take` has seen and left in place."""
        self._is_plain = self._wants_reasoning and not (self._holds_reasoning or self._tags)

    def add_tokens(self, step: Step, scored: int, counted: int, usage: Usage) -> None:
        """Add the logprobs of the step's first `scored` tokens, the ids of its first `counted`, and the usage."""
        # Logprobs and ids would spell out reasoning that the client has asked not to get.
        is_hidden = usage.reasoning_tokens > 0 and not self._wants_reasoning
        if step.logprobs and not is_hidden:
            self.events.append(Logprobs(step.logprobs[:scored]))
        if self.reports_tokens:
            self.events.append(TokenReport(step.ids[:counted] if self._wants_ids and not is_hidden else (), usage))

    def take(self) -> list[ReplyEvent]:
        events = self.events
        for event in events[self._scanned :]:
            if type(event) is Content:
                self.leaks.add(event.text)
        if self._is_plain:
            self.events = []
            return events
        if self._holds_reasoning and all(isinstance(each, _DURING_REASONING) for each in events[self._scanned :]):
            self._scanned = len(events)
            return []
        self.events, self._scanned = [], 0
        if not self._wants_reasoning:
            return [_without_own_fields(event) for event in events if not isinstance(event, Reasoning)]
        return (
            [each for event in events for each in self._inline_reasoning(event, self._tags)] if self._tags else events
        )

    def _inline_reasoning(self, event: ReplyEvent, tags: Between) -> Iterator[ReplyEvent]:
        if isinstance(event, Reasoning):
            yield Content(event.text if self._in_reasoning else self._opener + event.text)
            self._in_reasoning, self._opener = True, tags.opener
            return
        is_cut_off = isinstance(event, Finished) and event.reason == "length"
        if self._in_reasoning and not (is_cut_off or isinstance(event, _DURING_REASONING)):
            self._in_reasoning = False
            yield Content(tags.closer)
        yield event


def _without_own_fields(event: ReplyEvent) -> ReplyEvent:
    """Drop the server's own fields on the message, since one of them may repeat the reasoning."""
    if isinstance(event, Finished):
        event.reply_info.message.clear()
    return event
