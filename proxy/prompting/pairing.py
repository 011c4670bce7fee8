"""Putting each call's result right after it, in the order of the calls. Many templates pair them by position alone."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from proxy.request import Message

NO_RESULT = "The call was not run."

Place = tuple[int, int]
"""Of a message in the history, and of a call in that message."""


def paired(messages: Sequence[Message]) -> Iterator[Message]:
    """A result that answers no call keeps its place, and has `call_id` None."""
    results: dict[Place, Message] = {}
    others: dict[int, Message] = {}
    # A result with no id answers a call of the latest message. An id that is used again means its latest call.
    waiting: dict[str, deque[Place]] = {}
    for at, message in enumerate(messages):
        if message.calls:
            waiting |= {id: deque() for id in ("", *(call.id for call in message.calls))}
            for number, call in enumerate(message.calls):
                for id in {"", call.id}:
                    waiting[id].append((at, number))
        if message.role != "tool":
            others[at] = message
            continue
        places = waiting.get(message.call_id or "")
        while places and places[0] in results:
            places.popleft()
        if places:
            results[places[0]] = message
        else:
            others[at] = replace(message, call_id=None)
    for at, message in others.items():
        yield message
        for number, call in enumerate(message.calls):
            result = results.get((at, number), Message("tool", NO_RESULT))
            yield result if result.call_id == call.id else replace(result, call_id=call.id)
