"""Reading the bodies that name their own calls: JSON envelopes, and lists of Python calls."""

import re
from collections.abc import Callable

from parsers.declaration import EnvelopeBody
from parsers.lexicon import USUAL_KEYS
from parsers.markers import markers
from parsers.reading.bodies import strings
from parsers.reading.bodies.values import JSON, PYTHON, ValueReader, convert
from parsers.reading.draft import Draft
from parsers.reading.tape import Broken, Reading, Tape, discard
from parsers.shape import ANYTHING, Shape

_PYTHON_NAME = re.compile(r"[\w.:-]*")


def read_arguments(tape: Tape, reader: ValueReader, draft: Draft) -> Reading[None]:
    """Read a named call's arguments: an object, or a string that holds one."""
    if (yield from tape.accept(markers("{"))):
        yield from reader.members(draft.shape, draft.begin_arguments())
    else:
        pieces: list[str] = []
        yield from reader.value(ANYTHING, pieces.append)
        _take_arguments(draft, "".join(pieces))


def _take_arguments(draft: Draft, value: str) -> None:
    """Arguments that had to be read whole before they could be looked at."""
    if value.startswith('"'):
        value = strings.decode(value)
        draft.repairs.add("quoting")
    empty = value.strip() in ("", "null") and not draft.shape.required
    arguments = (
        "{}"
        if empty
        else convert(value, Shape({"type": "object", "allOf": [draft.shape.schema]}, draft.shape.root), JSON)
    )
    if not arguments:
        raise Broken
    draft.begin_arguments()(arguments)


def read_envelope(tape: Tape, body: EnvelopeBody, draft: Draft) -> Reading[None]:
    reader = ValueReader(tape, JSON, draft)
    early: list[str] = []
    has_arguments = has_strangers = False

    def member(index: int) -> Reading[None]:
        nonlocal has_arguments, has_strangers
        key, _ = yield from reader.key()
        draft.committed |= not draft.bare
        if "{name}" in body.keys and draft.name is None and key not in body.keys:
            draft.take_name(key)
            key = "{name}"
        role = body.keys.get(key, USUAL_KEYS.get(key, "stranger"))
        if role == "{name}" and draft.name is None:
            draft.take_name((yield from reader.text()))
        elif role is None and not has_arguments:
            has_arguments = True
            yield from read_arguments(tape, reader, draft) if draft.name else reader.value(ANYTHING, early.append)
        elif key == "function" and not draft.name and (yield from tape.accept(markers("{"))):
            yield from reader.sequence("}", member)
        elif role in (None, "{name}") or (role == "stranger" and (draft.bare or "{name}" in body.keys)):
            # Bare JSON with other keys, such as a tool's own definition, is an answer.
            draft.committed &= draft.live or not draft.bare
            raise Broken
        elif key in draft.shape.keys and role == "stranger":
            # An argument outside the arguments: to skip it would lose it.
            raise Broken
        else:
            has_strangers |= role == "stranger"
            yield from reader.value(ANYTHING, discard)

    if not (yield from tape.accept(markers("{"))):
        raise Broken
    yield from reader.sequence("}", member)
    if draft.name is None or (not has_arguments and (has_strangers or (draft.bare and draft.shape.required))):
        draft.committed &= not draft.bare
        raise Broken
    if early:
        _take_arguments(draft, "".join(early))
    elif not has_arguments:
        draft.begin_arguments()("{}")


def read_python_list(tape: Tape, first: Draft, another: Callable[[], Draft]) -> Reading[list[Draft]]:
    """The list is one unit, so none of its calls streams."""
    drafts: list[Draft] = []

    def call(index: int) -> Reading[None]:
        drafts.append(draft := another() if index else first)
        name = yield from tape.run(_PYTHON_NAME, 256)
        if not (yield from tape.accept(markers("("))):
            raise Broken
        draft.take_name(name)
        write = draft.begin_arguments(may_stream=False)
        yield from ValueReader(tape, PYTHON, draft).members(draft.shape, write, separator="=", closer=")")

    if (yield from tape.accept(markers("["))):
        start = tape.offset
        try:
            yield from ValueReader(tape, PYTHON, first).sequence("]", call)
        except Broken:
            # "[save(path) to store]" is prose: it gives no argument a value.
            gives_values = not set("='\"").isdisjoint(tape.since(start)) or tape.starved or len(drafts) > 1
            first.committed &= gives_values or not first.bare
            raise
    elif not first.bare:
        yield from call(0)
    if not drafts:
        raise Broken
    return drafts
