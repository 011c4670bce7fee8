"""Reading a reply that the server's own parser has already split into reasoning, content and calls."""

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
    """Stands in for a session, when the server has parsed the output.

    Its reasoning and its content each go through a session of their own, since both may hold markup that the server
    missed. The calls that it parsed are checked again, and come last.
    """

    def __init__(
        self, format: Format, tools: ChatTools, open_session: Callable[..., Session], session: Session, is_forced: bool
    ) -> None:
        """`session` is at the end of the prompt. With `is_forced`, it has also read our call prefix."""
        self._format, self._tools, self._open_session, self._is_forced = format, tools, open_session, is_forced
        self._content_session, self._calls = session, ParsedCalls(format, tools)
        self._reasoning_session: Session | None = None
        self.reasoning: list[str] = []
        self._has_content = self._has_calls = self._ended_in_reasoning = False
        self._undecided: list[str] | None = [] if session.in_reasoning and not session.length else None
        """Content after a prompt that opens reasoning. It is unparsed reasoning, or an answer after empty reasoning."""

    @property
    def in_reasoning(self) -> bool:
        return bool(self._reasoning_session or self._ended_in_reasoning or self._content_session.in_reasoning)

    @property
    def in_call(self) -> bool:
        return (self._reasoning_session or self._content_session).in_call

    def feed_reasoning(self, text: str) -> list[Event]:
        events = self._decide(is_reasoning=False)
        if not (self.reasoning or self._has_content):
            self._content_session = self._session_after_reasoning()
        self.reasoning.append(text)
        self._reasoning_session = self._reasoning_session or self._session_in_reasoning()
        return events + self._reasoning_session.feed(text)

    def feed(self, text: str) -> list[Event]:
        events = []
        if text.strip():
            self._has_content = True
            events += self._end_reasoning("length")
            if self._calls.look_complete:
                events += self._calls.finalize("stop")
        if self._undecided is None:
            return events + self._content_session.feed(text)
        self._undecided.append(text)
        recent = "".join(self._undecided[-_RECENT_PIECES:])
        is_closed = any(closer in recent for closer in markers_of(self._format).reasoning_closers)
        return events + self._decide(is_reasoning=True) if is_closed else events

    def feed_calls(self, pieces: Sequence[CallPiece]) -> list[Event]:
        self._calls.add(pieces)
        self._has_calls = True
        return self._end_reasoning("length") + self._decide(is_reasoning=False)

    def finalize(self, finish: str) -> list[Event]:
        self._ended_in_reasoning = self._reasoning_session is not None
        events = self._decide(is_reasoning=finish == "length") + self._end_reasoning(finish)
        # A server may parse our call prefix with the output, and send the whole call. Our half of it is then dropped.
        if not (self._is_forced and self._has_calls and not self._has_content):
            events += self._content_session.finalize(finish)
        return events + self._calls.finalize(finish)

    def reasoning_as_written(self) -> list[str]:
        span = reasoning_span(self._format)
        return [span.opener, *self.reasoning, span.closer] if span else []

    def _decide(self, is_reasoning: bool) -> list[Event]:
        """Parse the undecided content, now that it is known to begin as reasoning or as the answer."""
        held, self._undecided = self._undecided, None
        if held is not None and not is_reasoning:
            self._content_session = self._session_after_reasoning()
        return self._content_session.feed("".join(held)) if held else []

    def _end_reasoning(self, finish: str) -> list[Event]:
        """A call at the end of the reasoning is delivered only if `finish` is `stop`: the turn ends there."""
        session, self._reasoning_session = self._reasoning_session, None
        return session.finalize(finish) if session else []

    def _session_after_reasoning(self) -> Session:
        return self._open_session(self._format, self._tools, prompt_after_reasoning(self._format))

    def _session_in_reasoning(self) -> Session:
        # A format without calls may lack reasoning markers too, so Hermes stands in. With no tools it reads no call.
        format, tools = (self._format, self._tools) if self._format.calls else (FORMATS["hermes"], ())
        return self._open_session(format, tools, prompt_in_reasoning(format))
