"""Reading raw tokens. Every token of a step goes through the session, in order. This is the per-token path."""

from dataclasses import replace

from engine_adapter.contract import Generation, Step
from parsers import Vocabulary, open_session
from parsers.events import Event
from parsers.writing.forcing import Forcing, is_whole_json
from proxy.prompting.codec import Tokens
from proxy.prompting.shield import SEAL
from proxy.turns.leg import Allowance, Leg
from proxy.turns.source import Source


class RawLeg(Leg):
    def __init__(
        self,
        source: Source,
        prompt: Tokens,
        ending: str,
        generation: Generation,
        allowance: Allowance,
        forcing: Forcing | None = None,
    ) -> None:
        """`ending` is the end of the prompt, before any part of a call that `forcing` wrote for the model."""
        model = source.model
        super().__init__(model.engine.complete(prompt, generation), generation, allowance, ending.replace(SEAL, ""))
        self.prompt, self.ending = prompt, ending
        self.ids: list[int] = []
        self.pieces: list[str] = []
        self._source, self._detokenizer = source, model.codec.detokenizer()
        self._written = forcing.alone.replace(SEAL, "") if forcing else ""
        self._closing = forcing.closing.replace(SEAL, "") if forcing else ""
        vocabulary = model.codec.vocabulary
        if source.request.extra.get("ignore_eos"):
            vocabulary = replace(vocabulary, stop_ids=(), control_ids={*vocabulary.control_ids, *vocabulary.stop_ids})
        self._open(vocabulary if model.engine.abilities.returns_ids else None)

    def _open(self, vocabulary: Vocabulary | None) -> None:
        format, tools = self._source.model.format, self._source.policy.tools
        self.session = open_session(format, tools, self.ending, vocabulary=vocabulary, is_live=self._is_live)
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
            self.ids.append(id)
            self.pieces.append(text)
            if events:
                delivery.take(events)
            if session.in_reasoning:
                self._count_reasoning()
            if delivery.halted:
                return

    def _read_text(self, text: str) -> None:
        # Text that comes after its ids has been read from them already.
        if not text or (self.ids and self._source.model.codec.exact):
            return
        if self.counts_ids and not self.ids:
            self._open(None)
        for piece in self._detokenizer.split(text):
            self.pieces.append(piece)
            self._delivery.take(self.session.feed(piece))
            if not self.counts_ids:
                self._count_text(len(piece), self.session.in_reasoning)
            if self._delivery.halted:
                return

    def finalize(self, finish: str) -> list[Event]:
        rest = self._detokenizer.flush() if self.ids else ""
        closing = self._closing if self._closing and finish == "stop" and is_whole_json("".join(self.pieces)) else ""
        self.record.pieces, self.record.finish = [*filter(None, [self._written, *self.pieces, rest, closing])], finish
        return self.session.feed(rest) + self.session.feed_written(closing) + self.session.finalize(finish)
