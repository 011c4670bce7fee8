"""Reading tagged parameters, whose values are raw text.

Only a value's own closer ends it outright. Any other marker inside it is held until what follows settles it, and
the reading that needs no repair wins.
"""

import html
from json.encoder import encode_basestring

from parsers.declaration import TagsBody
from parsers.header import header, read_any
from parsers.markers import Markers, markers
from parsers.reading.bodies.strings import escape
from parsers.reading.bodies.values import JSON, PYTHON, ValueReader, convert
from parsers.reading.draft import Draft
from parsers.reading.tape import Broken, Reading, Sink, Tape, discard
from parsers.shape import KINDS, Shape

_CONSTANT_LENGTH = 16


class TagsReader:
    def __init__(self, tape: Tape, body: TagsBody, draft: Draft, call_closer: str, sequels: Markers) -> None:
        """`sequels` are the markers that can follow a call."""
        self._tape, self._body, self._draft, self._sequels = tape, body, draft, sequels
        self._openers = (body.opener, *body.variants)
        self._opener, self._closer = header(body.opener).trigger, ""
        self._call_closer = header(call_closer).trigger
        self._lead = body.opener[len(body.opener.rstrip()) :]
        self._trail = body.closer[: -len(body.closer.lstrip())]
        self._values: dict[str, str] = {}

    def read(self) -> Reading[None]:
        """Read up to the call's closer, or to where it should have been."""
        tape, draft, write = self._tape, self._draft, None
        while parameter := (yield from self._next_parameter()):
            write = write or draft.begin_arguments()
            key, stated_type = parameter
            self._closer = self._body.closer.strip().replace("{key}", key)
            start = tape.offset
            if key in self._values:
                # A parameter said twice is harmless. Two values for one key leave no right choice.
                yield from self._value(key, _Value(self._body, Shape(), None, discard))
                if tape.since(start) != self._values[key]:
                    raise Broken
                draft.repairs.add("doubled_tag")
                continue
            write(f"{', ' if self._values else '{'}{encode_basestring(key)}: ")
            shape = draft.shape.member(key, declared_only=True)
            yield from self._value(key, _Value(self._body, shape, stated_type, write))
            self._values[key] = tape.since(start)
        if not (yield from tape.next(markers(self._call_closer))):
            ended = (yield from tape.next(self._sequels)) or not (yield from tape.peek())
            if not (
                ended and draft.shape.required <= self._values.keys() and (write or draft.shape.schema is not True)
            ):
                raise Broken
        (write or draft.begin_arguments())("}" if self._values else "{}")

    def _next_parameter(self) -> Reading[tuple[str, str | None] | None]:
        tape, repairs = self._tape, self._draft.repairs
        yield from tape.run()
        while self._values and (yield from tape.accept(markers(self._closer))):
            repairs.add("doubled_tag")
            yield from tape.run()
        if (yield from tape.next(markers(self._call_closer))):
            return None
        found = yield from read_any(tape, self._openers, repairs, may_lack_a_tag=True)
        if not found:
            return None
        end = tape.offset
        if (yield from read_any(tape, self._openers, set())) == found:
            repairs.add("doubled_tag")
        else:
            tape.rewind(end)
        key, declared = found[1]["key"], self._draft.shape.keys
        if key not in declared and html.unescape(key) in declared:
            key = html.unescape(key)
        return key, found[1].get("type")

    def _value(self, key: str, value: "_Value") -> Reading[None]:
        tape, quote = self._tape, self._body.quote
        self._draft.last_value = tape.offset
        framed = yield from tape.accept(markers(self._lead, self._lead and "\r" + self._lead))
        if self._body.json_values:
            yield from ValueReader(tape, JSON, self._draft).value(value.shape, value.write)
            yield from tape.run()
            if not (yield from tape.accept(markers(self._closer))):
                raise Broken
            return
        if quote and (yield from tape.accept(markers(quote.opener))):
            if not (yield from tape.until(markers(quote.closer + self._closer), value.add)):
                raise Broken
            tape.take(quote.closer + self._closer)
        elif framed and (yield from tape.accept(markers(self._closer))):
            pass  # An empty value whose two newlines are one.
        else:
            yield from self._raw_value(key, value, framed)
        value.close()

    def _raw_value(self, key: str, value: "_Value", framing: str) -> Reading[None]:
        tape, trail = self._tape, self._trail
        own = {trail + self._closer, (framing if self._lead else trail) + self._closer}
        # Compact formats put nothing before the next marker, but their spread-out spellings put a newline.
        others = [lead + marker for marker in (self._opener, self._call_closer) for lead in ("", "\n")]
        wanted = markers(*own, self._closer, *others)
        possible_end: int | None = None
        held: list[str] = []
        sink: Sink = value.add
        while marker := (yield from tape.until(wanted, sink)):
            here, bare = tape.offset, marker.strip()
            if not (self._draft.by_id and tape.spelled(marker)):
                if marker in own:
                    value.add("".join(held))
                    tape.take(marker)
                    return
                if bare == self._opener:
                    if (yield from self._starts_parameter(key, marker, possible_end is not None)):
                        possible_end = here if possible_end is None else possible_end
                        break
                elif possible_end is None and (yield from self._could_end(marker)):
                    possible_end, sink = here, held.append
            sink(tape.take(marker[0]))
        if possible_end is None or not (marker or tape.finish == "stop") or not tape.reread(possible_end):
            raise Broken
        if not (yield from tape.accept(markers(self._closer))):
            self._draft.repairs.add("missing_tag")

    def _could_end(self, marker: str) -> Reading[bool]:
        """Whether what follows this unframed closer, or this call's closer, is what would follow a value's end."""
        tape, start = self._tape, self._tape.offset
        spaced = tape.behind(1) == " "
        tape.take(marker)
        space = yield from tape.run()
        followers = markers(self._opener, self._call_closer) if marker == self._closer else self._sequels
        plausible = (
            (marker != self._closer and "\n" in space and not spaced)
            or (yield from tape.next(followers))
            or not (yield from tape.peek())
        )
        tape.rewind(start)
        return bool(plausible)

    def _starts_parameter(self, key: str, marker: str, could_have_ended: bool) -> Reading[bool]:
        """Whether this opener is a real one, which shows that the value before it was left unclosed."""
        tape, start = self._tape, self._tape.offset
        found = yield from read_any(tape, self._openers, set())
        starts = bool(found) and could_have_ended
        if found and not starts and marker.startswith(self._trail):
            other, declared = found[1]["key"], self._draft.shape.keys
            awaited = other != key and other not in self._values and (other in declared or not declared)
            starts = awaited and not (yield from self._comes_again(tape.since(start).strip()))
        tape.rewind(start)
        return starts

    def _comes_again(self, opener: str) -> Reading[bool]:
        start = self._tape.offset
        found = yield from self._tape.until(Markers({opener, self._call_closer}))
        if not self._tape.reread(start):
            raise Broken
        return found == opener


class _Value:
    """Types a raw value. Text goes out as it comes, from the moment that the value can only be a string."""

    def __init__(self, body: TagsBody, shape: Shape, stated_type: str | None, write: Sink) -> None:
        self._body, self.shape, self.write = body, shape, write
        self._stated_string = stated_type == body.string_type and "string" in shape.kinds
        self._stated_other = stated_type not in (None, body.string_type)
        self._stays_text = self._stated_string or shape.kinds <= {"string", "boolean", "null"}
        self._stays_text &= shape.takes_any_string
        self._held: list[str] = []
        self._length = 0
        self._flowing = False

    def add(self, text: str) -> None:
        if self._flowing:
            self.write(encode_basestring(text)[1:-1])
            return
        self._held.append(text)
        self._length += len(text)
        if self._stays_text and self._length > _CONSTANT_LENGTH:
            self._flowing = True
            self.write('"' + escape("".join(self._held)))

    def close(self) -> None:
        text = "".join(self._held)
        self.write('"' if self._flowing else self._typed(text) or encode_basestring(text))

    def _typed(self, text: str) -> str | None:
        shape = self.shape
        if not shape.takes_string(text):
            return convert(text, shape, PYTHON)
        if self._stated_string or shape.kinds == {"string"} or (text != text.strip() and not self._stated_other):
            return None
        if text == self._body.null and "null" in shape.kinds:
            return "null"
        if text.lower() in ("true", "false") and "boolean" in shape.kinds:
            return text.lower()
        unknown = len(shape.kinds) == len(KINDS)
        return convert(text, shape, PYTHON if text[:1] in ("[", "{") and not unknown else JSON)
