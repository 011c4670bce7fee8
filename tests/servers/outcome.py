"""What one Chat request came to, in a shape that is the same for every server, streamed or not."""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from tests.servers.player import Generation


@dataclass
class Choice:
    """Servers differ in the whitespace that they leave around reasoning and calls, so the texts are stripped."""

    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    """Pairs of name and arguments."""
    ending: str | None = "stop"


@dataclass
class Outcome:
    choices: list[Choice]
    error: object
    usage: dict
    text_events: int
    generations: list[Generation] = field(repr=False)
    events: list[dict] = field(repr=False)
    """The chunks of a stream, or the one whole reply."""
    headers: object = field(repr=False)

    @property
    def reply(self):
        assert self.error is None
        [choice] = self.choices
        return choice

    @property
    def tokens(self):
        return self.usage["completion_tokens"]

    def said(self, name):
        """The values of a field of the reply, its choices or their messages, in order. Nulls are left out."""
        choices = [choice for event in self.events for choice in event.get("choices", ())]
        messages = [choice.get("delta") or choice.get("message") or {} for choice in choices]
        return [each[name] for each in (*self.events, *choices, *messages) if each.get(name) is not None]


def outcome_of(response, generations):
    if response.headers["content-type"].startswith("text/event-stream"):
        lines = response.text.split("\n")
        events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
    else:
        events = [response.json()]
    pieces = defaultdict(list)
    for event in events:
        for piece in event.get("choices", ()):
            message = piece.get("delta") or piece.get("message") or {}
            pieces[piece["index"]].append(message | {"ending": piece.get("finish_reason")})
    return Outcome(
        [_choice(pieces[index]) for index in sorted(pieces)],
        error=events[-1].get("error") if response.is_success else events[-1].get("error", events[-1]),
        usage=next((event["usage"] for event in reversed(events) if event.get("usage")), {}),
        text_events=sum(bool(piece.get("content")) for piece in pieces[0]),
        generations=list(generations),
        events=events,
        headers=response.headers,
    )


def _choice(pieces):
    calls = defaultdict(list)
    for piece in pieces:
        for position, call in enumerate(piece.get("tool_calls") or ()):
            calls[call.get("index", position)].append(call.get("function") or call["custom"])
    return Choice(
        _joined(pieces, "content").strip(),
        (_joined(pieces, "reasoning") or _joined(pieces, "reasoning_content")).strip(),
        [(_joined(call, "name"), _arguments(call)) for call in calls.values()],
        _joined(pieces, "ending") or None,
    )


def _arguments(pieces):
    """A stream shows a custom call as a function of `input`."""
    if custom_input := _joined(pieces, "input"):
        return {"input": custom_input}
    text = _joined(pieces, "arguments")
    with suppress(ValueError):
        return json.loads(text)
    return text


def _joined(pieces, key):
    return "".join(piece.get(key) or "" for piece in pieces)
