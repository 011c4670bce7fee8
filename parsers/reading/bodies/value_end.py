"""Finding where a tagged parameter's raw text ends.

Only a value's own closer ends it outright. Any other marker inside it is held until what follows settles it, and
the reading that needs no repair wins.
"""

from collections.abc import Collection

from parsers.declaration import TagsBody
from parsers.header import header
from parsers.lexicon import Lexicon
from parsers.markers import markers
from parsers.reading.headers import read_header
from parsers.reading.pending import PendingCall
from parsers.reading.tape import Broken, Reading, Sink, Tape


class ValueEnd:
    def __init__(
        self, tape: Tape, words: Lexicon, body: TagsBody, call_closer: str, pending: PendingCall, given: Collection[str]
    ) -> None:
        """`given` are the keys that the call has had so far."""
        self._tape, self._words, self._body, self._pending, self._given = tape, words, body, pending, given
        self._openers = (body.opener, *body.variants)
        self._opener, self._call_closer = header(body.opener).trigger, call_closer
        self._trail = body.closer.removesuffix(body.closer.lstrip())
        """The framing before a value's closer."""
        self._wrong_closers = [tag for tag in header(body.opener).tags if tag.startswith("</")]
        if (closer := body.closer.strip()).startswith("</") and "{key}" not in closer:
            garbled = (closer.removesuffix(">"), closer.replace("/", "", 1))
            self._wrong_closers += [lead + tag for tag in garbled for lead in {"", self._trail}]

    def pour(self, key: str, closer: str, framing: str, add: Sink) -> Reading[None]:
        """Pour the value into `add`, and consume its `closer`. Where the opener had `framing`, so should that."""
        tape = self._tape
        own = (self._trail + closer, framing + closer)
        closers = (closer, *self._wrong_closers)
        # Compact formats put nothing before the next marker, but their spread-out spellings put a newline.
        sequels = [lead + marker for marker in (self._opener, self._call_closer) for lead in ("", "\n")]
        wanted = markers(*own, *closers, *sequels)
        possible_end: int | None = None
        held: list[str] = []
        sink: Sink = add
        while marker := (yield from tape.until(wanted, sink)):
            if self._pending.is_data(tape, marker):
                pass
            elif marker in own:
                add("".join(held))
                tape.take(marker)
                return
            elif marker.strip() == self._opener:
                if (yield from self._starts_parameter(key, marker, could_have_ended=possible_end is not None)):
                    possible_end = tape.offset if possible_end is None else possible_end
                    break
            elif possible_end is None and (yield from self._could_end(marker, is_closer=marker in closers)):
                possible_end, sink = tape.offset, held.append
            sink(tape.take(marker[0]))
        if possible_end is None or not (marker or tape.finish == "stop" or self._had_ended("".join(held), closer)):
            raise Broken
        if not tape.reread(possible_end):
            raise Broken
        if (yield from tape.accept(markers(*closers))) != closer:
            self._pending.repairs.add("missing_tag")

    def pour_unclosed(self, add: Sink) -> Reading[None]:
        """In a format whose values have no closer, pour up to the next parameter or the end of the call."""
        tape, trail = self._tape, self._trail
        leads = {trail + self._body.separator + self._opener: self._opener, trail + self._call_closer: ""}
        leads |= {self._opener: self._opener, self._call_closer: ""}
        while marker := (yield from tape.until(markers(*leads), add)):
            start = tape.offset
            tape.take(marker.removesuffix(leads[marker]))
            ends = not leads[marker] or (yield from self._next_key())
            tape.rewind(start)
            if ends and not self._pending.is_data(tape, marker):
                return
            add(tape.take(marker[0]))
        raise Broken

    def _could_end(self, marker: str, is_closer: bool) -> Reading[bool]:
        """Whether what follows this unframed closer, or this call's closer, is what would follow a value's end."""
        tape, start = self._tape, self._tape.offset
        in_a_sentence = tape.behind(1) == " "
        tape.take(marker)
        ends_its_line = "\n" in (yield from tape.run())
        if is_closer:
            plausible = yield from tape.at_end_or(markers(self._opener, self._call_closer))
        else:
            plausible = (ends_its_line and not in_a_sentence) or (yield from tape.at_end_or(self._words.sequels))
        tape.rewind(start)
        return plausible

    def _had_ended(self, held: str, closer: str) -> bool:
        """Whether the call was over before the limit fell, though its value's own closer never came."""
        before, found, after = held.partition(self._call_closer or "\0")
        after, words = after.strip(), self._words
        if not found or not (words.sequels.whole_or_begun.match(after) or not after):
            return False
        return before.strip() == closer or bool(words.call_starts.whole.search(after))

    def _starts_parameter(self, key: str, marker: str, could_have_ended: bool) -> Reading[bool]:
        """Whether this opener is a real one, which shows that the value before it was left unclosed."""
        tape, start, declared = self._tape, self._tape.offset, self._pending.shape.keys
        other = yield from self._next_key()
        if other is None or could_have_ended:
            starts = other is not None
        else:
            awaited = other != key and other not in self._given and (other in declared or not declared)
            starts = awaited and marker.startswith(self._trail) and not (yield from self._comes_again(other))
        tape.rewind(start)
        return starts

    def _comes_again(self, key: str) -> Reading[bool]:
        """Whether the call opens this parameter later on, so that the first time was only text."""
        tape, start, found = self._tape, self._tape.offset, False
        while not found and (yield from tape.until(markers(self._opener, self._call_closer))) == self._opener:
            other = yield from self._next_key()
            found = other == key
            if other is None:
                tape.take(self._opener)
        if not tape.reread(start):
            raise Broken
        return found

    def _next_key(self) -> Reading[str | None]:
        found = yield from read_header(self._tape, self._openers)
        return found.holes["key"] if found else None
