"""Reading an array or an object that is written as tags inside a tag, where each tag is named for its key."""

from parsers.declaration import TagsBody
from parsers.delimiter import delimiter
from parsers.markers import marker_set
from parsers.reading.bodies.json_checks import MAX_DEPTH
from parsers.reading.bodies.raw_value import RawValue
from parsers.reading.bodies.strings import encode
from parsers.reading.bodies.value_end import ValueEnd
from parsers.reading.delimiter_reader import read_delimiter
from parsers.reading.tape import Mismatch, Reading, Tape
from parsers.schema.types import SchemaTypes

_ITEM = "item"


def closer_of(body: TagsBody, key: str) -> str:
    return body.closer.strip().replace("{key}", key)


def is_nested(tape: Tape, body: TagsBody, key: str, types: SchemaTypes, is_member: bool = False) -> Reading[bool]:
    """Whether the next value is nested tags. An empty value counts as that if it cannot be a string."""
    opener, closer, start = delimiter(body.opener).trigger, closer_of(body, key), tape.offset
    takes_text = "string" in types.kinds
    # A string may well begin with `<`.
    if not types.kinds & {"array", "object"} or (takes_text and not is_member and opener == "<"):
        return False
    yield from tape.skip_space()
    marker = yield from tape.next(marker_set(opener, closer))
    tape.rewind(start)
    return marker == opener or (marker == closer and not takes_text)


def read_nested(
    tape: Tape, body: TagsBody, end: ValueEnd, key: str, types: SchemaTypes, depth: int = 1
) -> Reading[str]:
    """Read a nested value through its closer, and return it as JSON text."""
    is_array, members = "array" in types.kinds, list[str]()
    yield from tape.skip_space()
    while not (yield from tape.accept(marker_set(closer_of(body, key)))):
        if depth >= MAX_DEPTH or not (found := (yield from read_delimiter(tape, (body.opener,)))):
            raise Mismatch
        name = found.holes["key"]
        if not members and "object" in types.kinds:
            is_array &= name == _ITEM
        if is_array:
            members.append((yield from _read_member(tape, body, end, name, types.item(len(members)), depth)))
        else:
            value = yield from _read_member(tape, body, end, name, types.member(name), depth)
            members.append(f"{encode(name)}: {value}")
        yield from tape.skip_space()
    return f"[{', '.join(members)}]" if is_array else f"{{{', '.join(members)}}}"


def _read_member(tape: Tape, body: TagsBody, end: ValueEnd, key: str, types: SchemaTypes, depth: int) -> Reading[str]:
    if (yield from is_nested(tape, body, key, types, is_member=True)):
        return (yield from read_nested(tape, body, end, key, types, depth + 1))
    pieces: list[str] = []
    value = RawValue(body, types, None, pieces.append)
    yield from end.read_value(key, "", value.add, is_nested=True)
    value.close()
    return "".join(pieces)
