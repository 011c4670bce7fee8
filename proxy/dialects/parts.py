"""What every dialect uses to turn its parts, blocks or items into Chat messages, which chat templates read."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import BeforeValidator

from engine_adapter import Json
from proxy.dialects.request_objects import RequestObject
from proxy.request import Message, ToolCall

ContentPiece = str | Json
"""Text, or a Chat content part that is not text."""


class TextPart(RequestObject):
    """A content part that holds text."""

    text: str


class RefusalPart(RequestObject):
    """A content part in which a model declined to answer. It is read as text."""

    refusal: str


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def as_json_text(value: object) -> object:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value


Parts = Annotated[list[Json], BeforeValidator(_as_parts)]
"""A list of parts, or a string, which is short for one text part."""

JsonText = Annotated[str, BeforeValidator(as_json_text)]
"""JSON as a string. Hand-written clients also send the object or array itself."""


def content_of(pieces: Iterable[ContentPiece]) -> str | list[Json]:
    """A message's content: Chat parts if any piece is not text, and otherwise the texts joined by newlines."""
    pieces = list(pieces)
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if len(texts) == len(pieces):
        return "\n".join(texts)
    return [{"type": "text", "text": piece} if isinstance(piece, str) else piece for piece in pieces]


def text_parts(pieces: Sequence[ContentPiece]) -> list[str]:
    """The value for `Message.parts`: the texts that `content_of` joins. It is empty if there is nothing to join."""
    texts = [piece for piece in pieces if isinstance(piece, str)]
    return texts if len(texts) == len(pieces) > 1 else []


def image_part(url: str, detail: str | None = None) -> Json:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail} if detail else {"url": url}}


def file_part(data_url: str, filename: str) -> Json:
    return {"type": "file", "file": {"file_data": data_url, "filename": filename}}


@dataclass(slots=True)
class AssistantTurn:
    """The pieces of one assistant message, which Responses splits into items and Messages into blocks."""

    reasoning: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    def messages(self) -> list[Message]:
        """One message, or none for an empty turn. No separator is added, since the model wrote none."""
        text, reasoning = "".join(self.text), "".join(self.reasoning)
        return [Message("assistant", text, reasoning or None, self.calls)] if text or reasoning or self.calls else []
