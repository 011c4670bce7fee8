"""Reading raw tokens. Every token of a step goes through the session, in order. This is the per-token path."""

from dataclasses import replace
from typing import NamedTuple

from engine_adapter.contract import Generation, Step
from parsers import Vocabulary, open_session
from parsers.events import Event
from parsers.writing.forcing import Forcing, is_whole_json
from proxy.prompting.codec import Tokens
from proxy.prompting.shield import SEAL
from proxy.turns.leg import Allowance, Leg
from proxy.turns.source import Source


class Context(NamedTuple):
    """What a generation goes on from."""

    tokens: Tokens
    ending: str
    """The text of its end, which tells a session how the turn begins."""


class RawLeg(Leg):
    def __init__(
        self,
        source: Source,
        context: Context,
        generation: Generation,
        allowance: Allowance,
        forcing: Forcing | None = None,
    ) -> None:
        model = source.model
        stream = model.engine.complete(context.tokens, generation)
        super().__init__(stream, generation, allowance, context.ending.replace(SEAL, ""))
        self._context = context
        self._ids: list[int] = []
        self.pieces: list[str] = []
        self._source, self._detokenizer = source, model.codec.detokenizer()
        self._written = forcing.alone.replace(SEAL, "") if forcing else ""
        self._closing = forcing.closing.replace(SEAL, "") if forcing else ""
        vocabulary = model.codec.vocabulary
        if source.request.extra.get("ignore_eos"):
            vocabulary = replace(vocabulary, stop_ids=(), control_ids={*vocabulary.control_ids, *vocabulary.stop_ids})
        self._open(vocabulary if model.engine.abilities.returns_ids else None)

    def _open(self, vocabulary: Vocabulary | None) -> None:
        format, tools, ending = self._source.model.format, self._source.policy.tools, self._context.ending
        self.session = open_session(format, tools, ending, vocabulary=vocabulary, is_live=self._is_live)
        self.counts_ids = vocabulary is not None
        self._notable_ids = vocabulary.notable_ids if vocabulary else frozenset()
        self.record.markers = list(vocabulary.markers.values()) if vocabulary else []
        self.session.feed_written(self._written)

    def read(self, step: Step) -> None:
        if not step.ids:
            self._read_text(step.text)
            return
        session, delivery = self.session, self._delivery
        for id, text in zip(step.ids, self._detokenizer.texts(step)):  # noqa: B905 (a keyword makes zip twice as slow)
            self.tokens += 1
            if id in self._notable_ids:
                before = session.length
                events, self.stopped, _ = session.feed_token(id, text)
                if self.stopped:
                    return
                # The session's offsets must hold for the pieces too.
                text = text if session.length > before else ""
            else:
                events = session.feed(text)
            self._ids.append(id)
            self.pieces.append(text)
            if events:
                delivery.take(events)
            if session.in_reasoning:
                self._count_reasoning()
            if delivery.halted:
                return

    def _read_text(self, text: str) -> None:
        # Text that comes after its ids has been read from them already.
        if not text or (self._ids and self._source.model.codec.exact):
            return
        if self.counts_ids and not self._ids:
            self._open(None)
        for piece in self._detokenizer.split(text):
            self.pieces.append(piece)
            self._delivery.take(self.session.feed(piece))
            if not self.counts_ids:
                self._count_text(len(piece), self.session.in_reasoning)
            if self._delivery.halted:
                return

    def finalize(self, finish: str) -> list[Event]:
        rest = self._detokenizer.flush() if self._ids else ""
        closing = self._closing if self._closing and finish == "stop" and is_whole_json("".join(self.pieces)) else ""
        self.record.pieces, self.record.finish = [*filter(None, [self._written, *self.pieces, rest, closing])], finish
        return self.session.feed(rest) + self.session.feed_written(closing) + self.session.finalize(finish)

    def context_within(self, most: int) -> tuple[Context, int]:
        """The prompt and the whole tokens among the output's first `most` characters, and their length in characters.

        The model's own ids keep the server's cache, and keep a spelled marker spelled.
        """
        tokens, ending = self._context
        if isinstance(tokens, str) or not (self._ids and self._source.model.codec.exact):
            return self._context, 0
        length = count = 0
        for seen, piece in enumerate(self.pieces, 1):
            if length + len(piece) > most:
                break
            if piece:  # An id with no text yet is part of a character, and is kept only with the rest of it.
                length, count = length + len(piece), seen
        return Context(tokens + self._ids[:count], ending + "".join(self.pieces[:count])), length
