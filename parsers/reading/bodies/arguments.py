"""Reading a named call's arguments where they are one value: an object, or a string that holds one."""

from parsers.reading.bodies import strings
from parsers.reading.bodies.json_checks import fitting_prefix, members_of
from parsers.reading.bodies.notations import JSON, Notation
from parsers.reading.bodies.value_reader import ValueReader, convert
from parsers.reading.pending import PendingCall
from parsers.reading.tape import Mismatch, Reading, Tape
from parsers.schema.types import ANYTHING, SchemaTypes


def read_arguments(tape: Tape, notation: Notation, pending: PendingCall) -> Reading[None]:
    reader = ValueReader(tape, notation, pending)
    if (yield from tape.peek()) == "{":
        write = pending.begin_arguments()
        if fitting := fitting_prefix((yield from pending.gather(tape)), pending.types):
            write(tape.take(fitting))
        else:
            tape.take("{")
            yield from reader.members(pending.types, write)
    else:
        pieces: list[str] = []
        yield from reader.value(ANYTHING, pieces.append)
        take_whole_arguments(pending, "".join(pieces))


def take_whole_arguments(pending: PendingCall, value: str) -> None:
    """Take arguments that have already been read as one JSON value, which may be a string that holds them."""
    if value.startswith('"'):
        value = strings.decode(value)
        pending.repairs.add("quoting")
    if value.strip() in ("", "null") and not pending.types.required:
        value = "{}"
    if not (arguments := _as_arguments(value, pending.types)):
        raise Mismatch
    pending.take_arguments(arguments)


def unwrap_arguments(pending: PendingCall) -> None:
    """`{"arguments": {…}}` stands for the inner object, if the tool has all of its keys and not the outer one."""
    if (value := pending.wrapped_value()) is None:
        return
    arguments = _as_arguments(strings.decode(value) if value.startswith('"') else value, pending.types)
    members = members_of(arguments or "")
    if arguments and members is not None and members.keys() <= pending.types.keys.keys():
        pending.replace_arguments(arguments)
        pending.repairs.add("wrapped_arguments")


def _as_arguments(text: str, types: SchemaTypes) -> str | None:
    if text == "{}":
        return text
    return convert(text, SchemaTypes({"type": "object", "allOf": [types.schema]}, types.root), JSON)
