"""Reading a named call's arguments where they are one value: an object, or a string that holds one."""

from parsers.markers import markers
from parsers.reading.bodies import strings
from parsers.reading.bodies.notations import JSON, Notation
from parsers.reading.bodies.values import ValueReader, convert
from parsers.reading.pending import PendingCall
from parsers.reading.tape import Broken, Reading, Tape
from parsers.shape import ANYTHING, Shape


def read_arguments(tape: Tape, notation: Notation, pending: PendingCall) -> Reading[None]:
    reader = ValueReader(tape, notation, pending)
    if (yield from tape.accept(markers("{"))):
        yield from reader.members(pending.shape, pending.begin_arguments())
    else:
        pieces: list[str] = []
        yield from reader.value(ANYTHING, pieces.append)
        take_whole_arguments(pending, "".join(pieces))


def take_whole_arguments(pending: PendingCall, value: str) -> None:
    """Arguments that had to be read whole before they could be looked at."""
    if value.startswith('"'):
        value = strings.decode(value)
        pending.repairs.add("quoting")
    if value.strip() in ("", "null") and not pending.shape.required:
        value = "{}"
    shape = Shape({"type": "object", "allOf": [pending.shape.schema]}, pending.shape.root)
    if not (arguments := "{}" if value == "{}" else convert(value, shape, JSON)):
        raise Broken
    pending.take_arguments(arguments)
