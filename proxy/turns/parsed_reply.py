"""Reading what a chat route's own parser has been through."""

from collections.abc import Callable, Sequence

from engine_adapter import CallPiece
from parsers import (
    FORMATS,
    ChatTools,
    Event,
    Format,
    Session,
    markers_of,
    prompt_after_reasoning,
    prompt_in_reasoning,
    reasoning_span,
)
from proxy.turns.parsed_calls import ParsedCalls

_RECENT_PIECES = 32


class ParsedReply:
    """Stands in for a session. Reasoning that the server split off, and content, each go through one of their own,
    since both may hold markup that it missed. The calls that it parsed are checked again, and come last."""

    def __init__(
        self, format: Format, tools: ChatTools, open_session: Callable[..., Session], session: Session, is_forced: bool
    ) -> None:
        """`session` is at the end of the prompt, or inside the call that we began, if `is_forced`."""
        self._format, self._tools, self._open_session, self._is_forced = format, tools, open_session, is_forced
        self._content, self._calls = session, ParsedCalls(format, tools)
        self._thought: Session | None = None
        self.reasoning: list[str] = []
        self._has_content = self._has_calls = self._ended_in_thought = False
        self._unsettled: list[str] | None = [] if session.in_reasoning and not session.length else None
        """The prompt opens reasoning, so this text is reasoning, unless the server took an empty one off."""

    @property
    def in_reasoning(self) -> bool:
        return bool(self._thought or self._ended_in_thought or self._content.in_reasoning)

    @property
    def in_call(self) -> bool:
        return (self._thought or self._content).in_call

    def feed_reasoning(self, text: str) -> list[Event]:
        events = self._settle(is_reasoning=False)
        if not (self.reasoning or self._has_content):
            self._content = self._session_after_reasoning()
        self.reasoning.append(text)
        self._thought = self._thought or self._session_in_reasoning()
        return events + self._thought.feed(text)

    def feed(self, text: str) -> list[Event]:
        events = []
        if text.strip():
            self._has_content = True
            events += self._end_thought("length")
            if self._calls.seem_whole:
                events += self._calls.finalize("stop")
        if self._unsettled is None:
            return events + self._content.feed(text)
        self._unsettled.append(text)
        recent = "".join(self._unsettled[-_RECENT_PIECES:])
        is_closed = any(closer in recent for closer in markers_of(self._format).reasoning_closers)
        return events + self._settle(is_reasoning=True) if is_closed else events

    def feed_calls(self, pieces: Sequence[CallPiece]) -> list[Event]:
        self._calls.add(pieces)
        self._has_calls = True
        return self._end_thought("length") + self._settle(is_reasoning=False)

    def finalize(self, finish: str) -> list[Event]:
        self._ended_in_thought = self._thought is not None
        events = self._settle(is_reasoning=finish == "length") + self._end_thought(finish)
        # A server may take our opening as its own, and send the whole call parsed.
        if not (self._is_forced and self._has_calls and not self._has_content):
            events += self._content.finalize(finish)
        return events + self._calls.finalize(finish)

    def reasoning_as_written(self) -> list[str]:
        span = reasoning_span(self._format)
        return [span.opener, *self.reasoning, span.closer] if span else []

    def _settle(self, is_reasoning: bool) -> list[Event]:
        held, self._unsettled = self._unsettled, None
        if held is not None and not is_reasoning:
            self._content = self._session_after_reasoning()
        return self._content.feed("".join(held)) if held else []

    def _end_thought(self, finish: str) -> list[Event]:
        """A call left in reasoning counts only if the turn stops there, which `finish` says."""
        thought, self._thought = self._thought, None
        return thought.finalize(finish) if thought else []

    def _session_after_reasoning(self) -> Session:
        return self._open_session(self._format, self._tools, prompt_after_reasoning(self._format))

    def _session_in_reasoning(self) -> Session:
        format, tools = (self._format, self._tools) if self._format.calls else (FORMATS["hermes"], ())
        return self._open_session(format, tools, prompt_in_reasoning(format))
