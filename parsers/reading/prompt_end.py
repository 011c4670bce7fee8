"""Where a prompt leaves the model. The turn starts there, whatever the request's flags say."""

import re
from enum import Enum, auto

from parsers.declaration import Format, Messages
from parsers.format_markers import FormatMarkers, markers_of
from parsers.markers import TAG

_ROLE_HEADER = re.compile(r"(?:^|(?:[|｜]>|\])(?:assistant|model|ai)?)\s*$")
"""Matches the end of the header that begins the assistant's turn."""
_MAX_ENDING_LENGTH = 256


class Position(Enum):
    """A place in the assistant's turn."""

    START = auto()
    """Nothing is begun, so the model may reason, answer or call."""
    REASONING = auto()
    AFTER_REASONING = auto()
    ANSWER = auto()
    """The marker that opens an answer is written. Only some formats have one."""
    AFTER_ANSWER = auto()
    CALL = auto()


def position_after(format: Format, prompt: str) -> Position:
    """Where in its turn the model is when it goes on from this prompt."""
    if format.messages:
        return _position_among_messages(format.messages, prompt)
    markers, answer = markers_of(format), format.answer
    if _leaves_reasoning_open(prompt, markers):
        return Position.REASONING
    if prompt.rstrip().endswith(tuple(markers.reasoning_closers)):
        return Position.AFTER_REASONING
    if begun_call(format, prompt):
        return Position.CALL
    if answer and answer.opener and prompt.endswith(answer.opener):
        return Position.ANSWER
    return Position.AFTER_ANSWER if answer and answer.closer and prompt.endswith(answer.closer) else Position.START


def rests_of_reasoning_openers(prompt: str, markers: FormatMarkers) -> list[str]:
    """What the model may have left to write of an opener, where the prompt stops at a shorter one."""
    written = max((opener for opener in markers.reasoning_openers if prompt.endswith(opener)), key=len, default=None)
    return [opener[len(written) :] for opener in markers.reasoning_openers if written and opener.startswith(written)]


def begun_call(format: Format, prompt: str) -> str:
    """The marker that starts a call, with its framing, if the prompt ends in one."""
    markers, ending = markers_of(format), prompt[-_MAX_ENDING_LENGTH:]
    written = ending.rstrip()
    starts = [start for start in markers.call_starts.texts - markers.bare_starts if written.endswith(start)]
    return ending[len(written) - max(map(len, starts)) :] if starts else ""


def _leaves_reasoning_open(prompt: str, markers: FormatMarkers) -> bool:
    for opener in markers.reasoning_openers:
        if (at := prompt.rfind(opener)) < 0:
            continue
        thought = prompt[at + len(opener) :]
        # An opener that text already follows counts only at the very start of the last turn.
        begun = _ROLE_HEADER.search(prompt[max(at - 32, 0) : at]) and not TAG.search(thought)
        if not thought.strip() or (begun and not any(closer in thought for closer in markers.reasoning_closers)):
            return True
    return False


def _position_among_messages(layout: Messages, prompt: str) -> Position:
    earlier, found, last = prompt.rpartition(layout.start)
    header, has_body, text = last.partition(layout.body)
    if not found or layout.end in text:
        return Position.START
    if has_body:
        return {layout.reasoning: Position.REASONING, layout.answer: Position.ANSWER}.get(header, Position.CALL)
    previous = earlier.rpartition(layout.start)[2].removesuffix(layout.end)
    has_reasoned = previous.startswith(layout.reasoning + layout.body) and layout.end not in previous
    return Position.AFTER_REASONING if has_reasoned else Position.START
