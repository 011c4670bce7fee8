"""Reading a JSON object that holds a call's name and its arguments, in either order."""

from parsers.declaration import EnvelopeBody
from parsers.format_markers import USUAL_ENVELOPE_KEYS
from parsers.markers import marker_set
from parsers.reading.bodies.arguments import read_arguments, take_whole_arguments
from parsers.reading.bodies.notations import JSON
from parsers.reading.bodies.value_reader import ValueReader
from parsers.reading.pending import PendingCall
from parsers.reading.tape import Mismatch, Reading, Tape, discard
from parsers.schema.types import ANYTHING

_BRACE = marker_set("{")
_NAME, _ARGUMENTS, _UNKNOWN = "{name}", None, "unknown"
"""What a key holds, in the terms of `EnvelopeBody.keys`. The value of any other known key is skipped."""


class EnvelopeReader:
    """Reads one envelope into a pending call."""

    def __init__(self, tape: Tape, body: EnvelopeBody, pending: PendingCall) -> None:
        self._tape, self._keys, self._pending = tape, body.keys, pending
        self._values = ValueReader(tape, JSON, pending)
        self._name_is_the_key = _NAME in body.keys
        self._named_by_opener = pending.name is not None
        self._has_arguments = False
        self._unknown_keys: set[str] = set()
        self._before_the_name: list[str] = []
        """Arguments that came before the tool's name, and so before their types were known."""

    def read(self) -> Reading[None]:
        pending = self._pending
        if not (yield from self._tape.accept(_BRACE)):
            raise Mismatch
        yield from self._values.sequence("}", self._member)
        may_lack_arguments = not (self._unknown_keys or (pending.bare and pending.types.required))
        if pending.name is None or not (self._has_arguments or may_lack_arguments):
            raise self._no_call()
        if self._unknown_keys & pending.types.keys.keys():
            # One of the tool's arguments stands outside the arguments object, and skipping it would lose it.
            raise Mismatch
        if self._before_the_name:
            take_whole_arguments(pending, "".join(self._before_the_name))
        elif not self._has_arguments:
            pending.take_arguments("{}")

    def _member(self, index: int) -> Reading[None]:
        pending, values = self._pending, self._values
        key, _ = yield from values.key()
        pending.is_committed |= not pending.bare
        if self._name_is_the_key and pending.name is None and key not in self._keys:
            pending.take_name(key)
            key = _NAME
        role = self._keys.get(key, USUAL_ENVELOPE_KEYS.get(key, _UNKNOWN))
        if role == _NAME and pending.name is None:
            pending.take_name((yield from values.text()))
        elif role == _NAME and self._named_by_opener:
            if pending.tools.identify((yield from values.text())) != pending.name:
                raise Mismatch
        elif role is _ARGUMENTS and not self._has_arguments:
            self._has_arguments = True
            if pending.name:
                yield from read_arguments(self._tape, JSON, pending)
            else:
                yield from values.value(ANYTHING, self._before_the_name.append)
        elif key == "function" and not pending.name and (yield from self._tape.accept(_BRACE)):
            yield from values.sequence("}", self._member)
        elif role in (_NAME, _ARGUMENTS) or (role == _UNKNOWN and (pending.bare or self._name_is_the_key)):
            raise self._no_call()
        else:
            if role == _UNKNOWN:
                self._unknown_keys.add(key)
            yield from values.value(ANYTHING, discard)

    def _no_call(self) -> Mismatch:
        """The error to raise. Bare JSON with other keys, such as a tool's definition, is an answer and not damage."""
        self._pending.is_committed &= self._pending.is_reported or not self._pending.bare
        return Mismatch()
