"""Parts, blocks and items become Chat messages, which is what chat templates read."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

from pydantic import BeforeValidator

from engine_adapter import Json, present
from proxy.dialects.wire import Wire
from proxy.request import Message, Tool, ToolCall

Piece = str | Json
"""Text, or a Chat content part that is not text."""


class TextPart(Wire):
    text: str


class RefusalPart(Wire):
    refusal: str


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def as_json_text(value: object) -> object:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value


Parts = Annotated[list[Json], BeforeValidator(_as_parts)]
"""A list of parts, or a string, which is short for one text part."""

JsonText = Annotated[str, BeforeValidator(as_json_text)]
"""JSON text, which hand-written clients also send unencoded."""


def content_of(pieces: Iterable[Piece]) -> str | list[Json]:
    """Texts are joined by a newline, so that none runs into the next."""
    pieces = list(pieces)
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if len(texts) == len(pieces):
        return "\n".join(texts)
    return [{"type": "text", "text": piece} if isinstance(piece, str) else piece for piece in pieces]


def text_parts(pieces: Sequence[Piece]) -> list[str]:
    """For `Message.parts`: nothing, unless `content_of` has texts to join."""
    texts = [piece for piece in pieces if isinstance(piece, str)]
    return texts if len(texts) == len(pieces) > 1 else []


def as_written(tools: Sequence[Tool], given: Sequence[Json]) -> list[Tool]:
    """Each function with its entry in Chat's `tools`. No server shows a template any other key of that entry."""
    entries = {
        entry["function"]["name"]: present(
            type="function", function=present(**entry["function"]), defer_loading=entry.get("defer_loading")
        )
        for entry in given
        if (entry.get("type") or "function") == "function"
    }
    return [replace(tool, written=entries.get(tool.name)) for tool in tools]


def image_part(url: str, detail: str | None = None) -> Json:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail} if detail else {"url": url}}


def file_part(data_url: str, filename: str) -> Json:
    return {"type": "file", "file": {"file_data": data_url, "filename": filename}}


@dataclass(slots=True)
class AssistantTurn:
    """One turn that a dialect had split into items or blocks. Joining them adds nothing to what the model wrote."""

    reasoning: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    def messages(self) -> list[Message]:
        text, reasoning = "".join(self.text), "".join(self.reasoning)
        return [Message("assistant", text, reasoning or None, self.calls)] if text or reasoning or self.calls else []
