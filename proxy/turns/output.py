"""Reading one generation. Every token of a step goes through the session, in order. This is the per-token path."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from engine_adapter import End, Step
from parsers import Call, CallPrefix, Damaged, Event, IsLive, Note, Vocabulary, collect, is_whole_json, open_session
from proxy.extensions import Extensions
from proxy.model import Model
from proxy.prompting.codec import PackedPrompt
from proxy.prompting.shield import SEAL
from proxy.reply import RawGeneration
from proxy.turns.parsed_reply import ParsedReply
from proxy.turns.policy import Policy

_RECENT_PIECES = 16


@dataclass(frozen=True)
class Start:
    """What a generation goes on from."""

    text: str
    """The prompt, or at least its end, which tells a session how the turn begins."""
    tokens: PackedPrompt = ""
    """The whole prompt, in raw mode."""
    reasoning: str = ""
    """The reasoning of earlier generations that the prompt holds, in chat mode."""
    forcing: CallPrefix | None = None
    """The opening of a call that we wrote for the model. The session reads it as output, so `text` lacks it."""
    is_constrained: bool = False
    is_json: bool = False
    """Only the answer can follow, so nothing in it is a call."""


class Output:
    """Turns one generation's steps into parser events, and counts its tokens. It does no I/O."""

    def __init__(
        self, model: Model, extensions: Extensions, policy: Policy, start: Start, budget: int | None, is_live: IsLive
    ) -> None:
        self.start, self._format, self._codec = start, model.format, model.codec
        self._tools, self._reads_bare_json = () if start.is_json else policy.tools, policy.reads_bare_json
        self._open_session = partial(open_session, is_live=is_live, reads_bare_json=policy.reads_bare_json)
        self._budget = sys.maxsize if budget is None else budget
        self._detokenizer = model.codec.detokenizer()
        self._opening = start.forcing.alone.replace(SEAL, "") if start.forcing else ""
        self._call_ends = [end for end in self._format.ends if any(end == s.call.closer for s in self._format.calls)]
        sees_special = model.engine.abilities.shows_special_tokens and model.kept_markers and not start.is_json
        self._control_texts = (
            model.codec.control_texts if sees_special and extensions.skip_special_tokens else frozenset()
        )
        self.ids: list[int] = []
        self.pieces: list[str] = []
        """The text of each token. With `ids`, there is one for each."""
        self._rest = ""
        self._parsed: ParsedReply | None = None
        self.tokens = self.reasoning_tokens = 0
        self.stopped = self._stopped_at_text = self.over_budget = False
        self.is_over = False
        """A stop token came, the reasoning budget is spent, or reasoning has ended and nothing else is wanted."""
        self.only_reasons = False
        self.end: End | None = None
        self._finish: str | None = None
        self.stop_id: int | None = None
        self._open(_as_asked(model.codec.vocabulary, extensions) if model.engine.abilities.returns_ids else None)

    @property
    def in_reasoning(self) -> bool:
        return (self._parsed or self.session).in_reasoning

    def read(self, step: Step) -> Iterator[list[Event]]:
        """Each token's events. A token is read, and counted, only when the events before it have been taken."""
        # Ids are raw, but without the model's own tokenizer they need the step's text.
        if step.ids and not self._parsed and (self._codec.exact or not step.parsed):
            return self._read_ids(step)
        if self.ids and self._codec.exact:
            return iter(())  # Text that comes after its ids has been read from them already.
        if self._vocabulary and not self.ids:
            self._open(None)
        if step.parsed and not self._parsed:
            self._parsed = ParsedReply(self._format, self._tools, self._open_session, self.session, bool(self._opening))
        return self._read_parsed(step, self._parsed) if self._parsed else self._read_text(step.text)

    def finalize(self, finish: str) -> list[Event]:
        self._finish, forcing = finish, self.start.forcing
        if self._stopped_at_text:
            return []
        # A server that holds the arguments to a schema does not let the model close the call.
        is_whole = forcing and finish == "stop" and is_whole_json("".join(self.pieces))
        closing = forcing.closing.replace(SEAL, "") if forcing and is_whole else ""
        held = self._detokenizer.flush() if self.ids else ""
        self._rest = held + closing
        if self._parsed:
            return self._parsed.feed(closing) + self._parsed.finalize(finish)
        return self.session.feed(held) + self.session.feed_written(closing) + self.session.finalize(finish)

    def reasoning(self) -> str:
        """All that the turn has reasoned so far."""
        if self.start.reasoning:
            return self.start.reasoning
        if self._parsed and self._parsed.reasoning:
            return "".join(self._parsed.reasoning)
        session = open_session(self._format, (), self.start.text)
        text = "".join(self.pieces)[: None if self.in_reasoning else self.session.reasoning_end or 0]
        return collect(session.feed(text) + session.finalize())["reasoning_content"] or ""

    def attempt(self) -> RawGeneration:
        pieces = [self._opening, *self.pieces, self._rest]
        if self._parsed and self._parsed.reasoning:
            prompt, pieces, markers = "", [*self._parsed.reasoning_as_written(), *pieces], []
        else:
            prompt = self.start.text.replace(SEAL, "")
            markers = list(self._vocabulary.markers.values()) if self._vocabulary else []
        return RawGeneration(prompt, [*filter(None, pieces)], self._finish, markers, self._reads_bare_json)

    def _open(self, vocabulary: Vocabulary | None) -> None:
        self._vocabulary, self._notable_ids = vocabulary, vocabulary.notable_ids if vocabulary else frozenset()
        self.session = self._open_session(self._format, self._tools, self.start.text, vocabulary=vocabulary)
        self.session.feed_written(self._opening)

    def _read_ids(self, step: Step) -> Iterator[list[Event]]:
        session = self.session
        for id, text in zip(step.ids, self._detokenizer.texts(step)):  # noqa: B905 (a keyword makes zip twice as slow)
            self.tokens += 1
            if id in self._notable_ids:
                before = session.length
                events, is_stop, _ = session.feed_token(id, text)
                if is_stop:
                    self.stopped, self.is_over, self.stop_id = True, True, id
                    return
                # The session's offsets must hold for the pieces too.
                text = text if session.length > before else ""
            else:
                events = session.feed(text)
            self.ids.append(id)
            self.pieces.append(text)
            if session.in_reasoning:
                self._count_reasoning()
            elif self.only_reasons:
                self.is_over = session.reasoning_end is not None
            if events:
                yield self._up_to_the_end_of_the_turn(events) if self._call_ends else events
            if self.is_over:
                return

    def _read_text(self, text: str) -> Iterator[list[Event]]:
        for piece in self._detokenizer.split(text) if text else ():
            self.tokens += not self.ids
            yield self._feed(piece)
            if self.is_over:
                return

    def _read_parsed(self, step: Step, parsed: ParsedReply) -> Iterator[list[Event]]:
        # What follows our own opening is the call, wherever a server's parser files it.
        reasoning, text = ("", step.reasoning + step.text) if self._opening else (step.reasoning, step.text)
        thought, said = (self._detokenizer.split(each) if each else () for each in (reasoning, text))
        for at, piece in enumerate([*thought, *said]):
            self.tokens += 1
            yield self._feed(piece, is_reasoning=at < len(thought))
            if self.is_over:
                return
        if step.calls:
            self.tokens += sum(len(self._detokenizer.split(p.arguments or " ")) for p in step.calls)
            yield parsed.feed_calls(step.calls)

    def _feed(self, piece: str, is_reasoning: bool = False) -> list[Event]:
        """Read one token that came without its id."""
        reader = self._parsed or self.session
        if piece in self._control_texts and not reader.in_call:
            return []
        if self._parsed and is_reasoning:
            events = self._parsed.feed_reasoning(piece)
        else:
            self.pieces.append(piece)
            events = reader.feed(piece)
        if reader.in_reasoning:
            self._count_reasoning()
        elif self.only_reasons and not self._parsed:
            self.is_over = self.session.reasoning_end is not None
        return self._up_to_the_end_of_the_turn(events) if events and self._call_ends else events

    def _up_to_the_end_of_the_turn(self, events: list[Event]) -> list[Event]:
        """Where a call's closer ends the turn, a server may not know that. The model would invent the tool's result."""
        for at, event in enumerate(events):
            is_call = isinstance(event, Call | Damaged) or (isinstance(event, Note) and event.dropped)
            if is_call and any(end in "".join(self.pieces[-_RECENT_PIECES:]) for end in self._call_ends):
                self.stopped = self.is_over = self._stopped_at_text = True
                return events[: at + 1]
        return events

    def _count_reasoning(self) -> None:
        self.reasoning_tokens += 1
        if self.reasoning_tokens >= self._budget:
            self.over_budget = self.is_over = True


def _as_asked(vocabulary: Vocabulary, extensions: Extensions) -> Vocabulary:
    stop_ids, control_ids = vocabulary.stop_ids, vocabulary.control_ids
    if extensions.ignore_eos:
        stop_ids, control_ids = (), {*control_ids, *stop_ids}
    if not extensions.skip_special_tokens:
        control_ids = ()
    # A token that stays in the text is read like any other, and the server stops after it.
    if extensions.stop_token_ids and not extensions.keeps_stop:
        stop_ids = {*stop_ids, *extensions.stop_token_ids}
    if stop_ids is vocabulary.stop_ids and control_ids is vocabulary.control_ids:
        return vocabulary
    return replace(vocabulary, stop_ids=stop_ids, control_ids=control_ids)
