"""A streamed Chat reply, read as a client would, and only for as long as it can tell us something."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field

import httpx

from engine_adapter.contract import Json
from engine_adapter.wire import faults
from engine_adapter.wire.framing import Framer
from engine_adapter.wire.json_bytes import loads
from engine_adapter.wire.transport import MAX_EVENT_BYTES

MOST_CHARACTERS = 500
"""Of text. Reasoning does not count, since a model may need all of the limit for it."""
_MOST_CALLS = 3


@dataclass
class Call:
    name: str = ""
    arguments: str = ""


@dataclass
class Answer:
    text: str = ""
    calls: dict[int, Call] = field(default_factory=dict)
    finish: str | None = None
    rambled: bool = False
    """We left before the end."""
    reasoned: bool = False
    text_events: int = 0
    tokens: int | None = None
    """As the server counts them, if it was asked to."""

    def add(self, choice: Json) -> None:
        delta = choice.get("delta") or {}
        self.text += delta.get("content") or ""
        self.text_events += bool(delta.get("content"))
        self.reasoned |= bool(delta.get("reasoning") or delta.get("reasoning_content"))
        self.finish = choice.get("finish_reason") or self.finish
        for piece in delta.get("tool_calls") or ():
            call, function = self.calls.setdefault(piece["index"], Call()), piece.get("function") or {}
            call.name += function.get("name") or ""
            call.arguments += function.get("arguments") or ""


async def read_answer(response: httpx.Response) -> Answer:
    """Raises `EngineError` for a refusal or an error event."""
    if not response.is_success:
        raise faults.from_response(response.status_code, response.headers, await response.aread())
    answer = Answer()
    async with aclosing(_payloads(response)) as payloads:
        async for payload in payloads:
            event = {} if payload == b"[DONE]" else loads(payload)
            if event.get("error"):
                raise faults.from_json(event)
            answer.tokens = (event.get("usage") or {}).get("completion_tokens", answer.tokens)
            for choice in event.get("choices") or ():
                answer.add(choice)
            if len(answer.calls) > _MOST_CALLS:
                answer.calls.popitem()  # It has only begun.
                answer.rambled = True
            answer.rambled |= len(answer.text) > MOST_CHARACTERS and not answer.calls
            if answer.rambled:
                break
    return answer


async def _payloads(response: httpx.Response) -> AsyncGenerator[bytes, None]:
    framer = Framer(MAX_EVENT_BYTES)
    async for chunk in response.aiter_bytes():
        for payload in framer.feed(chunk):
            yield payload
    for payload in framer.close():
        yield payload
