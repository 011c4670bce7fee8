"""Parsing one generation. Every token of a step goes through the session, in order. This is the per-token path."""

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
class GenerationStart:
    """What a generation continues from: its prompt, and what we know of the output that must follow."""

    text: str
    """The prompt, or at least its end, which tells a session how the turn begins."""
    tokens: PackedPrompt = ""
    """The whole prompt, in raw mode."""
    reasoning: str = ""
    """The reasoning of earlier generations that the prompt holds, in chat mode."""
    call_prefix: CallPrefix | None = None
    """The opening of a call that we wrote for the model. The session reads it as output, so `text` lacks it."""
    is_constrained: bool = False
    is_json: bool = False
    """Only the JSON answer can follow, so nothing in the output is a call."""


class GenerationOutput:
    """Turns one generation's steps into parser events, and counts its tokens. It does no I/O."""

    def __init__(
        self,
        model: Model,
        extensions: Extensions,
        policy: Policy,
        start: GenerationStart,
        budget: int | None,
        is_live: IsLive,
    ) -> None:
        """`budget` is the most tokens of reasoning, where the engine does not enforce that itself."""
        self.start, self._format, self._codec = start, model.format, model.codec
        self._tools = () if start.is_json else policy.tools
        self._reads_bare_json = policy.reads_bare_json
        self._open_session = partial(open_session, is_live=is_live, reads_bare_json=policy.reads_bare_json)
        self._budget = sys.maxsize if budget is None else budget
        self._detokenizer = model.codec.detokenizer()
        self._prefix_text = start.call_prefix.without_earlier_calls.replace(SEAL, "") if start.call_prefix else ""
        self._final_closers = [
            end for end in self._format.ends if any(end == s.call.closer for s in self._format.calls)
        ]
        """Closers of a call that also end the turn, such as Harmony's `<|call|>`."""
        sees_special = model.engine.abilities.shows_special_tokens and model.kept_markers and not start.is_json
        self._control_texts = (
            model.codec.control_texts if sees_special and extensions.skip_special_tokens else frozenset()
        )
        """The special tokens to drop from output that comes without ids."""
        self.ids: list[int] = []
        self.pieces: list[str] = []
        """The text of each token. Where the engine returns ids, there is one piece for each of `ids`."""
        self._tail = ""
        """Text that `finalize` added after the last piece."""
        self._parsed: ParsedReply | None = None
        self.tokens = self.reasoning_tokens = 0
        self.stopped = False
        """The model ended its turn, with a stop token or a final closer."""
        self._stopped_at_text = self.over_budget = False
        self.is_over = False
        """A stop token came, the reasoning budget is spent, or reasoning has ended and nothing else is wanted."""
        self.ends_with_reasoning = False
        self.end: End | None = None
        self._finish: str | None = None
        self.stop_id: int | None = None
        self._open_session_with(
            _apply_extensions(model.codec.vocabulary, extensions) if model.engine.abilities.returns_ids else None
        )

    @property
    def in_reasoning(self) -> bool:
        return (self._parsed or self.session).in_reasoning

    def read(self, step: Step) -> Iterator[list[Event]]:
        """Yield each token's events. If the caller stops early, the rest of the step is neither parsed nor counted."""
        # Ids are always raw. But without the model's own tokenizer, their text is known only if the step is unparsed.
        if step.ids and not self._parsed and (self._codec.has_tokenizer or not step.parsed):
            return self._read_ids(step)
        if self.ids and self._codec.has_tokenizer:
            return iter(())  # Text that comes after its ids has been read from them already.
        if self._vocabulary and not self.ids:
            self._open_session_with(None)  # No ids came after all, so markers must be recognised by their text.
        if step.parsed and not self._parsed:
            self._parsed = ParsedReply(
                self._format, self._tools, self._open_session, self.session, bool(self._prefix_text)
            )
        return self._read_parsed(step, self._parsed) if self._parsed else self._read_text(step.text)

    def finalize(self, finish: str) -> list[Event]:
        self._finish, call_prefix = finish, self.start.call_prefix
        if self._stopped_at_text:
            return []
        # A server that constrains the arguments with a schema stops at their end, so we write the call's closer.
        is_whole = call_prefix and finish == "stop" and is_whole_json("".join(self.pieces))
        closing = call_prefix.closing.replace(SEAL, "") if call_prefix and is_whole else ""
        held = self._detokenizer.flush() if self.ids else ""
        self._tail = held + closing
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

    def for_capture(self) -> RawGeneration:
        pieces = [self._prefix_text, *self.pieces, self._tail]
        if self._parsed and self._parsed.reasoning:
            prompt, pieces, markers = "", [*self._parsed.reasoning_as_written(), *pieces], []
        else:
            prompt = self.start.text.replace(SEAL, "")
            markers = list(self._vocabulary.markers.values()) if self._vocabulary else []
        return RawGeneration(prompt, [*filter(None, pieces)], self._finish, markers, self._reads_bare_json)

    def _open_session_with(self, vocabulary: Vocabulary | None) -> None:
        self._vocabulary = vocabulary
        self._notable_ids = vocabulary.notable_ids if vocabulary else frozenset()
        self.session = self._open_session(self._format, self._tools, self.start.text, vocabulary=vocabulary)
        self.session.feed_written(self._prefix_text)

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
                # A token that the session drops gets an empty piece, so that the session's offsets fit the pieces.
                text = text if session.length > before else ""
            else:
                events = session.feed(text)
            self.ids.append(id)
            self.pieces.append(text)
            if session.in_reasoning:
                self._count_reasoning()
            elif self.ends_with_reasoning:
                self.is_over = session.reasoning_end is not None
            if events:
                yield self._stop_at_call_closer(events) if self._final_closers else events
            if self.is_over:
                return

    def _read_text(self, text: str) -> Iterator[list[Event]]:
        for piece in self._detokenizer.split(text) if text else ():
            if not self.ids:
                self.tokens += 1
            yield self._feed(piece)
            if self.is_over:
                return

    def _read_parsed(self, step: Step, parsed: ParsedReply) -> Iterator[list[Event]]:
        # All that follows our call prefix is the call, even if the server's parser takes it for reasoning.
        reasoning, text = ("", step.reasoning + step.text) if self._prefix_text else (step.reasoning, step.text)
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
        elif self.ends_with_reasoning and not self._parsed:
            self.is_over = self.session.reasoning_end is not None
        return self._stop_at_call_closer(events) if events and self._final_closers else events

    def _stop_at_call_closer(self, events: list[Event]) -> list[Event]:
        """End the turn at a final closer. A server may go on past it, and the model would invent the tool's result."""
        for at, event in enumerate(events):
            is_call = isinstance(event, Call | Damaged) or (isinstance(event, Note) and event.dropped)
            if is_call and any(end in "".join(self.pieces[-_RECENT_PIECES:]) for end in self._final_closers):
                self.stopped = self.is_over = self._stopped_at_text = True
                return events[: at + 1]
        return events

    def _count_reasoning(self) -> None:
        self.reasoning_tokens += 1
        if self.reasoning_tokens >= self._budget:
            self.over_budget = self.is_over = True


def _apply_extensions(vocabulary: Vocabulary, extensions: Extensions) -> Vocabulary:
    """The vocabulary, with the stop and control tokens that the client's own fields ask for."""
    stop_ids, control_ids = vocabulary.stop_ids, vocabulary.control_ids
    if extensions.ignore_eos:
        stop_ids, control_ids = (), {*control_ids, *stop_ids}
    if not extensions.skip_special_tokens:
        control_ids = ()
    # A stop token that the client wants in the text is read like any other, and the server stops after it.
    if extensions.stop_token_ids and not extensions.keeps_stop:
        stop_ids = {*stop_ids, *extensions.stop_token_ids}
    if stop_ids is vocabulary.stop_ids and control_ids is vocabulary.control_ids:
        return vocabulary
    return replace(vocabulary, stop_ids=stop_ids, control_ids=control_ids)
