"""Finding where a tagged parameter's raw text ends.

A value ends at the closer that balances its opener, so it keeps any pairs of its own tags. If the turn holds no such
closer, it ends at the first place where the call could go on. If that reading leaves tags over, the call is damaged.
"""

import re
from collections.abc import Collection
from functools import lru_cache

from parsers.declaration import Between, CallSyntax, TagsBody
from parsers.delimiter import delimiter
from parsers.format_markers import FormatMarkers
from parsers.markers import marker_set
from parsers.reading.delimiter_reader import MAX_HOLE_LENGTH, read_delimiter
from parsers.reading.pending import PendingCall
from parsers.reading.tape import Mismatch, Reading, Sink, Tape, discard

_REST_OF_A_TAG = re.compile(r"[^<>]*>?")
_LAST_TAG = re.compile(r"<(/?)([^\s<>]*)>?\s*\Z")
_IN_A_SENTENCE = re.compile(r"(?:\S |`)\Z")


class ValueTags:
    """The markers that matter inside a value. They are worked out once for each closer."""

    def __init__(self, opener: str, closer: str, call_closer: str, framing: str, quote: Between | None) -> None:
        closer = quote.closer + closer.strip() if quote else closer
        self.closer, self.opener, self.call_closer = closer.strip(), delimiter(opener).trigger, call_closer
        self.framing_before = closer.removesuffix(closer.lstrip())
        """The whitespace before the closer."""
        self.own = (self.framing_before + self.closer, framing + self.closer)
        """The closer's proper spellings. Where the opener had framing, so should the closer."""
        self.nested: tuple[str, ...] = (self.opener,)
        """The texts that open an inner pair, which this same closer would close."""
        misspelt = [tag for tag in delimiter(opener).tags if tag.startswith("</")]
        if quote:
            self.nested = (quote.opener,)
        elif "</" in self.closer:
            stem = self.closer.replace("</", "<", 1).removesuffix(">")
            self.nested = tuple(stem + follower for follower in ">= ")
            misspelt += [self.closer.removesuffix(">"), f"{stem}>"]
        self.closers = marker_set(
            *(lead + tag for tag in (self.closer, *misspelt) for lead in ("", self.framing_before, framing))
        )
        """The closer's proper spellings, and the ways in which models misspell it."""
        # Compact formats put nothing before the next marker, but their spread-out spellings put a newline.
        followers = (self.opener, call_closer)
        spread = ["\n" + marker for marker in followers if not self.closer.startswith(marker)]
        self.all = marker_set(*self.closers.texts, *self.nested, *followers, *spread)


_value_tags = lru_cache(maxsize=1024)(ValueTags)


class ValueEnd:
    """Reads the raw values of one call, each up to where it ends."""

    def __init__(
        self, tape: Tape, markers: FormatMarkers, call: CallSyntax, pending: PendingCall, given: Collection[str]
    ) -> None:
        """`given` holds the keys that the call has had so far, and grows as the call is read."""
        assert isinstance(call.body, TagsBody)
        self._tape, self._markers, self._body, self._pending, self._given = tape, markers, call.body, pending, given
        self._call_closer = delimiter(call.closer).trigger

    def read_value(
        self, key: str, framing: str, add: Sink, quote: Between | None = None, is_nested: bool = False
    ) -> Reading[None]:
        """Send the value's text to `add`, and consume its closer.

        `framing` is the whitespace that followed the opener. In a `quote`, or nested in another value, only the proper
        closer ends the value.
        """
        tape, start = self._tape, self._tape.offset
        closer = self._body.closer.replace("{key}", key)
        tags = _value_tags(self._body.opener, closer, self._call_closer, framing, quote)
        self._pending.value_closers.add(tags.closer)
        depth, wanted, sink = 0, tags.all, add
        guesses = _EndGuesses()
        while marker := (yield from tape.until(wanted, sink)):
            if not self._pending.is_data(tape, marker):
                if marker in tags.own and not depth:
                    if guesses.another_began and not self._opens_a_call(start, guesses.end):
                        raise Mismatch  # The tags that balance lie in two calls.
                    add(tape.since(guesses.first) if guesses.first is not None else "")  # The text that was held.
                    tape.take(marker)
                    return
                if not is_nested and (not quote or marker == tags.closer or guesses.end is not None):
                    yield from self._update_guesses(marker, key, tags, depth, guesses)
                if guesses.is_certain:
                    break
                if guesses.first is not None and sink is add:
                    wanted, sink = marker_set(*tags.all.texts, *self._markers.call_openers), discard
                if marker.strip() == tags.closer:
                    depth = max(depth - 1, 0)
                elif (yield from self._opens_a_pair(marker, tags)):
                    depth += 1
            sink(tape.take(marker))
        yield from self._end_at_guess(guesses, start, tags, add)

    def read_unclosed_value(self, add: Sink) -> Reading[None]:
        """In a format whose values have no closer, send text to `add` up to the next parameter or the call's end."""
        tape, framing_before, opener = self._tape, self._body.closer, delimiter(self._body.opener).trigger
        leads = {framing_before + self._body.separator + opener: opener, framing_before + self._call_closer: ""}
        leads |= {opener: opener, self._call_closer: ""}
        while marker := (yield from tape.until(marker_set(*leads), add)):
            ends = not leads[marker] or (yield from self._key_after(marker.removesuffix(leads[marker])))
            if ends and not self._pending.is_data(tape, marker):
                return
            add(tape.take(marker[0]))
        raise Mismatch

    def _update_guesses(
        self, marker: str, key: str, tags: ValueTags, depth: int, guesses: "_EndGuesses"
    ) -> Reading[None]:
        """Note what this marker says about where the value ends, in case no closer balances its opener."""
        tape, bare = self._tape, marker.strip()
        if bare == tags.opener and not guesses.call_ended:
            other = yield from self._key_after("")
            in_place = marker.startswith(tags.framing_before) and not _IN_A_SENTENCE.search(tape.behind(2))
            if guesses.first is None and in_place and self._is_expected_key(other, key):
                guesses.first, guesses.next_key = tape.offset, other
            elif other == guesses.next_key:
                # The call opens this parameter again, so the first time was only text.
                guesses.next_key = None
        elif guesses.end is None and marker in tags.closers.texts:
            other = yield from self._key_after(marker)
            if other is not None or (yield from self._call_ends_after(marker)):
                guesses.is_ambiguous = other is not None and not self._is_expected_key(other, key)
                lacks_only_framing = bare == tags.closer and not depth and guesses.first is None
                guesses.is_certain = lacks_only_framing and self._is_expected_key(other, key)
                guesses.take_end(tape.offset)
        elif guesses.end is None and bare == tags.call_closer and (yield from self._call_ends_after("")):
            guesses.take_end(tape.offset)
        if guesses.end is not None:
            guesses.follow(bare == tags.closer, bare == tags.call_closer, marker in self._markers.call_openers)

    def _end_at_guess(self, guesses: "_EndGuesses", start: int, tags: ValueTags, add: Sink) -> Reading[None]:
        """End the value where it was guessed to end."""
        tape, end = self._tape, guesses.end if guesses.next_key is None else guesses.first
        if end is None or guesses.first is None:
            raise Mismatch
        # The value is known to reach this far, so the search for the end of the damage need not go back into it.
        self._pending.last_value = None
        if guesses.is_ambiguous:
            raise Mismatch
        if not guesses.is_certain and tape.finish == "length":
            # What was cut may have been the rest of this value, if it quotes a call.
            was_closed = tape.since(end).lstrip().startswith(tags.closer) or guesses.another_began
            if self._opens_a_call(start, end) or not (guesses.call_ended and was_closed):
                raise Mismatch
        if not tape.reread(end):
            raise Mismatch
        text, held = tape.since(start), tape.since(guesses.first)
        is_closed = (yield from tape.accept(tags.closers)).strip() == tags.closer
        # A value that begins with its opener may have had it doubled, and one that ends in a tag may be closed by it.
        if text.lstrip().startswith(tags.nested) or (not is_closed and _ends_in_a_lone_tag(text)):
            raise Mismatch
        if not is_closed:
            self._pending.repairs.add("missing_tag")
        add(held)

    def _opens_a_call(self, start: int, end: int | None) -> bool:
        """Whether a call's start occurs in the value's text between these offsets."""
        return bool(end and self._markers.call_starts.whole.search(self._tape.since(start), 0, end - start))

    def _opens_a_pair(self, marker: str, tags: ValueTags) -> Reading[bool]:
        tape, start = self._tape, self._tape.offset
        if not marker.lstrip().startswith(tags.nested):
            return False
        tape.take(marker)
        rest = "" if marker.endswith(">") else (yield from tape.look(_REST_OF_A_TAG, MAX_HOLE_LENGTH))[0]
        tape.rewind(start)
        return not rest.endswith("/>")

    def _is_expected_key(self, other: str | None, key: str) -> bool:
        """Whether `other` is a parameter that the call may still have, after the one named `key`."""
        declared = self._pending.types.keys
        return other not in (None, key) and other not in self._given and (other in declared or not declared)

    def _key_after(self, marker: str) -> Reading[str | None]:
        """The key of the parameter that opens right after this marker, if one does."""
        tape, start = self._tape, self._tape.offset
        tape.take(marker)
        found = yield from read_delimiter(tape, (self._body.opener, *self._body.variants))
        tape.rewind(start)
        return found.holes["key"] if found else None

    def _call_ends_after(self, marker: str) -> Reading[bool]:
        """Whether the turn ends after this marker, or the call's closer comes and is no part of a sentence."""
        tape, start = self._tape, self._tape.offset
        in_a_sentence = not marker and tape.behind(1) == " "
        tape.take(marker)
        yield from tape.skip_space()
        if (yield from tape.accept(marker_set(self._call_closer))):
            ends_its_line = "\n" in (yield from tape.skip_space()) and not in_a_sentence
            ends = bool(marker) or ends_its_line or (yield from tape.at_end_or(self._markers.after_call))
        else:
            ends = not (yield from tape.peek())
        tape.rewind(start)
        return ends


class _EndGuesses:
    """Where a value ends if no closer balances its opener, and whether the rest of the turn bears that out."""

    first: int | None = None
    """The earliest offset at which the value could end. Its text is held from here on."""
    next_key: str | None = None
    """The parameter that opens at `first`, which shows that the value was left unclosed."""
    end: int | None = None
    """The first closer, of the value or of the call, after which the turn could go on."""
    is_certain = False
    """The closer at `end` lacks only its framing, and an expected parameter follows it."""
    is_ambiguous = False
    """The text could be read in more than one way, so the call is damaged."""
    call_ended = False
    another_began = False
    _between_calls = False

    def take_end(self, offset: int) -> None:
        self.end = offset
        if self.first is None:
            self.first = offset

    def follow(self, closes_a_value: bool, closes_a_call: bool, opens_a_call: bool) -> None:
        """Note a marker after the guessed end. A value's closer outside every call shows the guess was too early."""
        self.is_ambiguous |= closes_a_value and self._between_calls
        self.call_ended |= closes_a_call
        self.another_began |= opens_a_call and self.call_ended
        self._between_calls = closes_a_call or (self._between_calls and not opens_a_call)


def _ends_in_a_lone_tag(text: str) -> bool:
    last = _LAST_TAG.search(text)
    return last is not None and not (last[1] and f"<{last[2]}" in text[: last.start()])
