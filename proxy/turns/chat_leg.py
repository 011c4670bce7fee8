"""Reading a chat route's deltas.

Reasoning that the server split off, and content, each go through a session. Calls that it parsed come last.
"""

from engine_adapter.contract import Conversation, Generation, Step
from parsers import FORMATS, Session, open_session
from parsers.events import Event
from parsers.lexicon import lexicon
from parsers.writing.forcing import Forcing, is_whole_json
from parsers.writing.layout import answer_span, reasoning_span
from proxy.turns.leg import Allowance, Leg
from proxy.turns.parsed_calls import ParsedCalls
from proxy.turns.source import Source


class ChatLeg(Leg):
    def __init__(
        self,
        source: Source,
        conversation: Conversation,
        generation: Generation,
        allowance: Allowance,
        opens_reasoning: bool = False,
        forcing: Forcing | None = None,
    ) -> None:
        self._model, self._tools, self._forcing = source.model, source.policy.tools, forcing
        super().__init__(self._model.engine.chat(conversation, generation), generation, allowance, prompt="")
        self.reasoning: list[str] = []
        self._content: list[str] = []
        self._calls = ParsedCalls(self._model.format, self._tools)
        self._thought: Session | None = None
        self._unsettled: list[str] | None = [] if opens_reasoning else None
        """The prompt opens reasoning, so this text is reasoning, unless the server has split that off already."""
        is_answer = not forcing and (conversation.continue_final or self._model.server_splits_reasoning)
        self.session = self._session_in(answer_span(self._model.format).opener if is_answer else "")
        self.session.feed(forcing.alone if forcing else "")
        self._parsed_for_us = False

    def read(self, step: Step) -> None:
        # What follows our own opening is the call, wherever a server's parser files it.
        reasoning, text = ("", step.reasoning + step.text) if self._forcing else (step.reasoning, step.text)
        if not (reasoning or text or step.calls):
            return
        events = self._read_reasoning(reasoning) if reasoning else []
        if text.strip() or step.calls:
            events += self._end_thought("length")
        if text.strip() and self._calls.seem_whole:
            events += self._calls.finalize("stop")
        if text and not self._thought:
            events += self._read_content(text)
        if step.calls:
            events += self._settle(is_reasoning=False)
            self._calls.add(step.calls)
            self._parsed_for_us = True
        self._delivery.take(events)
        self._count_text(
            len(reasoning) + len(text), bool(self._thought or self._unsettled) or self.session.in_reasoning
        )

    def finalize(self, finish: str) -> list[Event]:
        forcing, content = self._forcing, "".join(self._content)
        was_cut_while_reasoning = finish == "length" and not self._model.server_splits_reasoning
        events = self._settle(was_cut_while_reasoning) + self._end_thought(finish)
        if forcing and finish == "stop" and is_whole_json(content):
            self._content.append(forcing.closing)
            events += self.session.feed(forcing.closing)
        span = reasoning_span(self._model.format)
        thought = [span.opener, *self.reasoning, span.closer] if span and self.reasoning else []
        self.record.pieces, self.record.finish = [*thought, forcing.alone if forcing else "", *self._content], finish
        # A server may take our opening as its own, and send the whole call parsed.
        if not (forcing and self._parsed_for_us and not content.strip()):
            events += self.session.finalize(finish)
        return events + self._calls.finalize(finish)

    def _read_reasoning(self, text: str) -> list[Event]:
        if not self._model.server_splits_reasoning and not self._content:
            self.session = self._session_in(answer_span(self._model.format).opener)
        self._model.server_splits_reasoning = True
        self.reasoning.append(text)
        self._thought = self._thought or self._session_in_reasoning()
        return self._settle(is_reasoning=False) + self._thought.feed(text)

    def _read_content(self, text: str) -> list[Event]:
        self._content.append(text)
        if self._unsettled is None:
            return self.session.feed(text)
        self._unsettled.append(text)
        recent = "".join(self._unsettled[-32:])
        closed = any(closer in recent for closer in lexicon(self._model.format).reasoning_closers)
        return self._settle(is_reasoning=True) if closed else []

    def _settle(self, is_reasoning: bool) -> list[Event]:
        held, self._unsettled = self._unsettled, None
        if held and is_reasoning:
            self.session = self._session_in_reasoning()
        return self.session.feed("".join(held)) if held else []

    def _end_thought(self, finish: str) -> list[Event]:
        """A call left in reasoning counts only if the turn stops there, which `finish` says."""
        thought, self._thought = self._thought, None
        return thought.finalize(finish) if thought else []

    def _session_in(self, opener: str) -> Session:
        format = self._model.format
        prompt = format.messages.start + opener if format.messages and opener else opener
        return open_session(format, self._tools, prompt, is_live=self._is_live)

    def _session_in_reasoning(self) -> Session:
        format = self._model.format if self._model.format.calls else FORMATS["hermes"]
        span = reasoning_span(format)
        prompt = (format.messages.start if format.messages else "") + (span.opener if span else "")
        return open_session(format, self._tools if self._model.format.calls else [], prompt, is_live=self._is_live)
