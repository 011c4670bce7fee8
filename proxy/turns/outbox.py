"""The events that are ready for the client, in the form that it asked for."""

from collections.abc import Iterator

from engine_adapter import Step
from parsers import Between, LeakWatch, Position, position_after
from proxy.reply import Content, Finished, Logprobs, Reasoning, ReplyEvent, TokenReport, Usage
from proxy.turns.source import Source

_OF_REASONING = (Reasoning, Logprobs, TokenReport)
"""The events that may come while the model reasons."""


class Outbox:
    """Collects one choice's events between two writes."""

    def __init__(self, source: Source) -> None:
        extensions, policy, format = source.extensions, source.policy, source.model.format
        # A client may ask for special tokens, or for JSON that looks like a call.
        special_tokens = source.model.codec.foreign_tokens if extensions.skip_special_tokens else ()
        self.leaks = LeakWatch(() if policy.check_answer else policy.tools, special_tokens)
        self.events: list[ReplyEvent] = []
        self.reports_tokens = source.request.reports_progress or extensions.return_token_ids
        self._wants_ids, self._wants_reasoning = extensions.return_token_ids, extensions.include_reasoning
        self._holds_reasoning = not extensions.stream_reasoning
        self._tags = format.reasoning[0] if format.reasoning and extensions.inlines_reasoning else None
        """Those around reasoning that is to stay in the content."""
        prompt_has_opener = self._tags and position_after(format, source.ending) is Position.REASONING
        self._opener = self._tags.opener if self._tags and not prompt_has_opener else ""
        self._in_reasoning = False
        self._looked_at = 0
        self._is_plain = self._wants_reasoning and not (self._holds_reasoning or self._tags)

    def add_tokens(self, step: Step, scored: int, counted: int, usage: Usage) -> None:
        """The logprobs of the step's first `scored` tokens, the ids of its first `counted`, and the usage so far."""
        # Either would spell out reasoning that the client has asked not to get.
        is_hidden = usage.reasoning_tokens > 0 and not self._wants_reasoning
        if step.logprobs and not is_hidden:
            self.events.append(Logprobs(step.logprobs[:scored]))
        if self.reports_tokens:
            self.events.append(TokenReport(step.ids[:counted] if self._wants_ids and not is_hidden else (), usage))

    def take(self) -> list[ReplyEvent]:
        events = self.events
        for event in events[self._looked_at :]:
            if type(event) is Content:
                self.leaks.add(event.text)
        if self._is_plain:
            self.events = []
            return events
        if self._holds_reasoning and all(isinstance(each, _OF_REASONING) for each in events[self._looked_at :]):
            self._looked_at = len(events)
            return []
        self.events, self._looked_at = [], 0
        if not self._wants_reasoning:
            return [_without_own_fields(event) for event in events if not isinstance(event, Reasoning)]
        return [each for event in events for each in self._inlined(event, self._tags)] if self._tags else events

    def _inlined(self, event: ReplyEvent, tags: Between) -> Iterator[ReplyEvent]:
        if isinstance(event, Reasoning):
            yield Content(event.text if self._in_reasoning else self._opener + event.text)
            self._in_reasoning, self._opener = True, tags.opener
            return
        is_cut_off = isinstance(event, Finished) and event.reason == "length"
        if self._in_reasoning and not (is_cut_off or isinstance(event, _OF_REASONING)):
            self._in_reasoning = False
            yield Content(tags.closer)
        yield event


def _without_own_fields(event: ReplyEvent) -> ReplyEvent:
    """A server may repeat the reasoning in a message's field of its own."""
    if isinstance(event, Finished):
        event.reply_info.message.clear()
    return event
