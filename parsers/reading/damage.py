"""Finding where a broken call ends, so that it takes no neighbour with it."""

import re

from parsers.declaration import EnvelopeBody
from parsers.markers import Markers, markers
from parsers.reading.headers import LONGEST_HOLE
from parsers.reading.pending import PendingCall
from parsers.reading.tape import Reading, Tape

_ENDS_OF_A_BODY = ("}", "]", ")", ">")
_AFTER_A_WORD = frozenset(" ,;.")
_NAME = re.compile(r'[^"\n]*')


def skip_to_end(tape: Tape, pending: PendingCall | None, ends: Markers) -> Reading[str]:
    """Skip to the first of `ends` that is outside the broken call's strings. It is returned, and not consumed."""
    failure = _back_to_last_value(tape, pending)
    return (yield from _next_end(tape, ends, failure))


def skip_to_envelope(tape: Tape, pending: PendingCall, body: EnvelopeBody, ends: Markers) -> Reading[bool]:
    """Skip to the next envelope for a declared tool. False, with nothing skipped, if one of `ends` comes first."""
    lead, has_name, _ = body.before.partition("{name}")
    leads = (lead, lead.replace(" ", "")) if has_name else ()
    wanted, failure = markers(*leads, *ends.texts), _back_to_last_value(tape, pending)
    while (marker := (yield from _next_end(tape, wanted, failure))) in leads:
        start = tape.offset
        tape.take(marker)
        if (yield from tape.look(_NAME, LONGEST_HOLE))[0] in pending.toolbox.shapes:
            tape.rewind(start)
            return True
    tape.reread(min(failure, tape.offset))
    return False


def _back_to_last_value(tape: Tape, pending: PendingCall | None) -> int:
    """An unclosed string has swallowed what followed it. Returns where reading failed."""
    failure = tape.offset
    if pending and pending.last_value is not None and not tape.cut_off:
        tape.reread(pending.last_value)
    return failure


def _next_end(tape: Tape, ends: Markers, failure: int) -> Reading[str]:
    while marker := (yield from tape.until(ends)):
        # Inside a string that may be unclosed, a marker counts only where a body could have ended.
        could_end = tape.offset >= failure or tape.behind(8).rstrip("` \n,;").endswith(_ENDS_OF_A_BODY)
        if could_end and not (yield from _is_in_a_sentence(tape, marker)):
            break
        tape.take(marker)
    return marker


def _is_in_a_sentence(tape: Tape, marker: str) -> Reading[bool]:
    """A broken call's values may talk about calls, and what they say must not become one."""
    before = tape.behind(2)
    return before[:1].isalpha() and before[1:] == " " and (yield from tape.peek(len(marker))) in _AFTER_A_WORD
