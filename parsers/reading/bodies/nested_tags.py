"""Reading an array or an object that is written as tags inside a tag, where each tag is named for its key."""

from json.encoder import encode_basestring

from parsers.declaration import TagsBody
from parsers.header import header
from parsers.markers import marker_set
from parsers.reading.bodies.fit import DEEPEST
from parsers.reading.bodies.raw_value import RawValue
from parsers.reading.bodies.value_end import ValueEnd
from parsers.reading.headers import read_header
from parsers.reading.tape import Broken, Reading, Tape
from parsers.schema.types import SchemaTypes

_ITEM = "item"


def closer_of(body: TagsBody, key: str) -> str:
    return body.closer.strip().replace("{key}", key)


def is_nested(tape: Tape, body: TagsBody, key: str, shape: SchemaTypes, inside: bool = False) -> Reading[bool]:
    """Whether tags come next in place of raw text, or no tags where no text will do."""
    opener, closer, start = header(body.opener).trigger, closer_of(body, key), tape.offset
    takes_text = "string" in shape.kinds
    # A string may well begin with `<`.
    if not shape.kinds & {"array", "object"} or (takes_text and not inside and opener == "<"):
        return False
    yield from tape.run()
    marker = yield from tape.next(marker_set(opener, closer))
    tape.rewind(start)
    return marker == opener or (marker == closer and not takes_text)


def read_nested(
    tape: Tape, body: TagsBody, end: ValueEnd, key: str, shape: SchemaTypes, depth: int = 1
) -> Reading[str]:
    """The value's JSON, read up to and including its closer."""
    is_array, members = "array" in shape.kinds, list[str]()
    yield from tape.run()
    while not (yield from tape.accept(marker_set(closer_of(body, key)))):
        if depth >= DEEPEST or not (found := (yield from read_header(tape, (body.opener,)))):
            raise Broken
        name = found.holes["key"]
        if not members and "object" in shape.kinds:
            is_array &= name == _ITEM
        if is_array:
            members.append((yield from _read_member(tape, body, end, name, shape.item(len(members)), depth)))
        else:
            value = yield from _read_member(tape, body, end, name, shape.member(name), depth)
            members.append(f"{encode_basestring(name)}: {value}")
        yield from tape.run()
    return f"[{', '.join(members)}]" if is_array else f"{{{', '.join(members)}}}"


def _read_member(tape: Tape, body: TagsBody, end: ValueEnd, key: str, shape: SchemaTypes, depth: int) -> Reading[str]:
    if (yield from is_nested(tape, body, key, shape, inside=True)):
        return (yield from read_nested(tape, body, end, key, shape, depth + 1))
    pieces: list[str] = []
    value = RawValue(body, shape, None, pieces.append)
    yield from end.pour(key, "", value.add, is_nested=True)
    value.close()
    return "".join(pieces)
