"""What a session reports, in the order that the model wrote it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class Content:
    """The next piece of the answer."""

    text: str


@dataclass(slots=True)
class Reasoning:
    """The next piece of the reasoning."""

    text: str


@dataclass(slots=True)
class CallOpened:
    """A live call has begun: its `Arguments` follow as they come, and then `Call`, `Damaged` or a cut-off `Note`."""

    name: str


@dataclass(slots=True)
class Arguments:
    """The next piece of a live call's JSON text."""

    text: str


@dataclass(slots=True)
class Call:
    """A complete call. `arguments` is the text of one JSON object. `start` is its section's offset in the output."""

    name: str
    arguments: str
    start: int = 0


@dataclass(slots=True)
class Damaged:
    """Text that was meant as a call and cannot be read as one. `name` is set if the tool's name could be read."""

    text: str
    start: int = 0
    name: str | None = None


@dataclass(slots=True)
class Note:
    """Something was repaired, or dropped. `kind` comes from a small fixed set, so that it can label a metric."""

    kind: str
    dropped: bool = False


Event = Content | Reasoning | CallOpened | Arguments | Call | Damaged | Note
EventSink = Callable[[Event], object]
IsLive = Callable[[str], bool]
"""Says whether a call to this tool is live, which means that its arguments stream before it is complete."""


def never_live(name: str) -> bool:
    return False


def collect(events: Iterable[Event]) -> dict[str, Any]:
    """Join events into one message. A damaged call's text is kept, as content."""
    content, reasoning, calls = [], [], []
    for event in events:
        match event:
            case Content(text) | Damaged(text):
                content.append(text)
            case Reasoning(text):
                reasoning.append(text)
            case Call(name, arguments):
                calls.append({"name": name, "arguments": arguments})
    return {"content": "".join(content) or None, "reasoning_content": "".join(reasoning) or None, "tool_calls": calls}
