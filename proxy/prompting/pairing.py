"""Putting each call's result right after it, in the order of the calls. Many templates pair them by position alone."""

from collections import deque
from collections.abc import Iterator, Sequence

from proxy.request import Message

NO_RESULT = "The call was not run."

_CallPlace = tuple[int, int]
"""The index of a message in the history, and of a call in that message."""


def pair_results(messages: Sequence[Message]) -> Iterator[Message]:
    """The messages, with one result after each call. A result that answers no call keeps its place."""
    results: dict[_CallPlace, Message] = {}
    others: dict[int, Message] = {}
    # The calls that each id may answer. An id that is used again means its latest call, and "" stands for a result
    # with no id, which answers a call of the latest message that has calls.
    waiting: dict[str, deque[_CallPlace]] = {}
    for at, message in enumerate(messages):
        if message.calls:
            waiting |= {id: deque() for id in ("", *(call.id for call in message.calls))}
            for number, call in enumerate(message.calls):
                for id in {"", call.id}:
                    waiting[id].append((at, number))
        places = waiting.get(message.call_id or "") if message.role == "tool" else None
        while places and places[0] in results:
            places.popleft()
        if places:
            results[places[0]] = message
        else:
            others[at] = message
    rest = deque(others.items())
    while rest:
        at, message = rest.popleft()
        yield message
        for number in range(len(message.calls)):
            result = results.get((at, number))
            # Some clients make up ids. So a call with no result takes an unmatched one that comes right after it.
            if result is None and rest and rest[0][1].role == "tool":
                result = rest.popleft()[1]
            yield result or Message("tool", NO_RESULT)
