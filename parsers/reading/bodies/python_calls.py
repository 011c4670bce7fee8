"""Reading Python calls with keyword arguments. A list of them is one unit, so none of its calls streams."""

import re
from collections.abc import Callable

from parsers.markers import marker_set
from parsers.reading.bodies.notations import PYTHON
from parsers.reading.bodies.value_reader import ValueReader
from parsers.reading.delimiter_reader import MAX_HOLE_LENGTH
from parsers.reading.pending import PendingCall
from parsers.reading.tape import Mismatch, Reading, Tape

_NAME = re.compile(r"[\w.:-]*")
_SIGNS_OF_A_VALUE = frozenset("='\"{")


def read_python_calls(tape: Tape, first: PendingCall, another: Callable[[], PendingCall]) -> Reading[list[PendingCall]]:
    """Read a list of calls, or one call after a marker. `another` makes each pending call after `first`."""
    calls: list[PendingCall] = []

    def call(index: int) -> Reading[None]:
        calls.append(another() if index else first)
        return _read_call(tape, calls[-1])

    if (yield from tape.accept(marker_set("["))):
        start = tape.offset
        try:
            yield from ValueReader(tape, PYTHON, first).sequence("]", call)
        except Mismatch:
            # "[save(path) to store]" is prose: it gives no argument a value.
            gives_values = tape.hit_end or len(calls) > 1 or (yield from _shows_a_value(tape, start))
            first.is_committed &= gives_values or not first.bare
            raise
    elif not first.bare:
        yield from call(0)
    if not calls:
        raise Mismatch
    return calls


def _shows_a_value(tape: Tape, start: int) -> Reading[bool]:
    return not _SIGNS_OF_A_VALUE.isdisjoint(tape.since(start) + (yield from tape.peek()))


def _read_call(tape: Tape, pending: PendingCall) -> Reading[None]:
    name = yield from tape.take_while(_NAME, MAX_HOLE_LENGTH)
    if not (yield from tape.accept(marker_set("(", " ("))):
        raise Mismatch
    pending.take_name(name)
    write = pending.begin_arguments(may_stream=False)
    yield from ValueReader(tape, PYTHON, pending).members(pending.types, write, separator="=", closer=")")
