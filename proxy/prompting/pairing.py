"""Putting each call's result right after it, in the order of the calls. Many templates pair them by position alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from proxy.request import Message

NO_RESULT = "The call was not run."


def paired(messages: Sequence[Message]) -> Iterator[Message]:
    """A result that answers no call keeps its place, and has `call_id` None."""
    results: dict[tuple[int, int], Message] = {}
    waiting: dict[str, list[tuple[int, int]]] = {}
    latest: list[tuple[int, int]] = []
    others: dict[int, Message] = {}
    for at, message in enumerate(messages):
        if message.calls:
            latest = [(at, number) for number in range(len(message.calls))]
            waiting |= {call.id: [] for call in message.calls}
            for place, call in zip(latest, message.calls, strict=True):
                waiting[call.id].append(place)
        if message.role != "tool":
            others[at] = message
            continue
        places = waiting.get(message.call_id, []) if message.call_id else latest
        if unanswered := [place for place in places if place not in results]:
            results[unanswered[0]] = message
        else:
            others[at] = replace(message, call_id=None)
    for at, message in others.items():
        yield message
        for number, call in enumerate(message.calls):
            yield replace(results.get((at, number), Message("tool", NO_RESULT)), call_id=call.id)
