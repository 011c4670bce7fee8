"""Finding where a damaged call ends, so that it takes no neighbour with it, and whether a call ended too soon."""

import re
from collections.abc import Collection

from parsers.declaration import CallSyntax, EnvelopeBody, TagsBody
from parsers.delimiter import delimiter
from parsers.markers import MarkerSet, marker_set
from parsers.reading.delimiter_reader import MAX_HOLE_LENGTH, read_delimiter
from parsers.reading.pending import PendingCall
from parsers.reading.tape import Reading, Tape

_ENDS_OF_A_BODY = ("}", "]", ")", ">")
_AFTER_A_WORD = frozenset(" ,;.")
_AFTER_A_MEMBER = marker_set(",", "}", "]")
_NAME = re.compile(r'[^"\n]*')


def skip_to_end(tape: Tape, pending: PendingCall | None, ends: MarkerSet) -> Reading[str]:
    """Skip to the first of `ends` that is outside the damaged call's strings. It is returned, and not consumed."""
    failure = _back_to_last_value(tape, pending)
    return (yield from _next_end(tape, ends, failure, pending.quotable_openers if pending else ()))


def skip_to_envelope(tape: Tape, pending: PendingCall, body: EnvelopeBody, ends: MarkerSet) -> Reading[bool]:
    """Skip to the next envelope for a declared tool. Returns False, with nothing skipped, if one of `ends` is first."""
    lead, has_name, _ = body.before.partition("{name}")
    leads = (lead, lead.replace(" ", "")) if has_name else ()
    wanted, failure = marker_set(*leads, *ends.texts), _back_to_last_value(tape, pending)
    while (marker := (yield from _next_end(tape, wanted, failure))) in leads:
        start = tape.offset
        tape.take(marker)
        if (yield from tape.look(_NAME, MAX_HOLE_LENGTH))[0] in pending.tools.declared:
            tape.rewind(start)
            return True
    tape.reread(min(failure, tape.offset))
    return False


def was_cut_short(tape: Tape, call: CallSyntax, pending: PendingCall, turn_ends: MarkerSet) -> Reading[bool]:
    """Whether a raw value's closer comes after the call. If so, what seemed to end the call was that value's text.

    The search stops where the next call opens a value, so each part of a turn is searched once.
    """
    if not pending.value_closers or pending.is_draft:
        return False
    start, hit_end, found = tape.offset, tape.hit_end, False
    if isinstance(call.body, TagsBody):
        opener, followers = (
            call.body.opener,
            marker_set(delimiter(call.body.opener).trigger, delimiter(call.closer).trigger),
        )
    else:
        opener, followers = call.opener + "{", _AFTER_A_MEMBER
    next_call, in_next_call = delimiter(call.opener).trigger, False
    wanted = marker_set(next_call, delimiter(opener).trigger, *pending.value_closers, *turn_ends.texts)
    while not found and (marker := (yield from tape.until(wanted))) and marker not in turn_ends.texts:
        is_closer = marker in pending.value_closers
        in_next_call |= marker == next_call
        if in_next_call and not is_closer and (yield from read_delimiter(tape, (opener,))):
            break
        tape.take(marker)
        if is_closer:
            yield from tape.skip_space()
            found = bool((yield from tape.next(followers)))
    if found:
        pending.last_value = None
        return True
    tape.hit_end = hit_end
    return not tape.reread(start)


def _back_to_last_value(tape: Tape, pending: PendingCall | None) -> int:
    """Go back to the last string, which may have swallowed the call's end. Returns where reading had failed."""
    failure = tape.offset
    if pending and pending.last_value is not None and not tape.cut_off:
        tape.reread(pending.last_value)
    return failure


def _next_end(tape: Tape, ends: MarkerSet, failure: int, quotable_openers: Collection[str] = ()) -> Reading[str]:
    """Skip to one of `ends`. A call that opens on the way is skipped too: a value may quote it, and it must not run."""
    depth = 0
    while marker := (yield from tape.until(ends)):
        # Inside a string that may be unclosed, a marker counts only where a body could have ended.
        could_end = tape.offset >= failure or tape.behind(8).rstrip("` \n,;").endswith(_ENDS_OF_A_BODY)
        if marker in quotable_openers:
            if not (yield from _is_in_a_sentence(tape, marker)):
                depth += 1
        elif depth:
            depth -= 1
        elif could_end and not (yield from _is_in_a_sentence(tape, marker)):
            break
        tape.take(marker)
    return marker


def _is_in_a_sentence(tape: Tape, marker: str) -> Reading[bool]:
    """Whether the next marker stands between words. A damaged call's values may talk about calls."""
    before = tape.behind(2)
    return before[:1].isalpha() and before[1:] == " " and (yield from tape.peek(len(marker))) in _AFTER_A_WORD
