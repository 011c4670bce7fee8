"""Chat messages. Clients send back whatever their SDK gave them, so fields that we do not know are ignored."""

from typing import Literal

from pydantic import Field

from engine_adapter import Json
from proxy.dialects.flat_tools import custom_arguments
from proxy.dialects.parts import JsonText, Parts, Piece, RefusalPart, TextPart, content_of, text_parts
from proxy.dialects.wire import Name, Wire, each, kind_of, missing, read_kind, unsupported
from proxy.request import Message, ToolCall


class _Media(Wire):
    """Left for the upstream's chat route to read."""


_PARTS: dict[str, type[Wire]] = {
    **dict.fromkeys(["text", "input_text", "output_text"], TextPart),
    "refusal": RefusalPart,
    **dict.fromkeys(["image_url", "input_audio", "audio_url", "video_url", "file"], _Media),
}


class _Function(Wire):
    name: Name
    arguments: JsonText = ""


class _Custom(Wire):
    name: Name
    input: str = ""


class _Call(Wire):
    id: str = ""
    function: _Function | None = None
    custom: _Custom | None = None


class _Message(Wire):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts = Field(default_factory=list)
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str = ""
    tool_calls: list[Json] = Field(default_factory=list)
    tool_call_id: str | None = None
    function_call: Json | None = None


def read_message(data: Json, where: str) -> Message:
    message = _Message.read(data, where)
    if message.function_call:
        raise unsupported(f"{where}.function_call", "use tool_calls")
    pieces = [_piece(*part) for part in each(message.content, f"{where}.content")]
    content, parts = content_of(pieces), text_parts(pieces)
    if message.role != "assistant":
        return Message(message.role, content, call_id=message.tool_call_id, name=message.name, parts=parts)
    calls = [_call(*call) for call in each(message.tool_calls, f"{where}.tool_calls")]
    reasoning = message.reasoning or message.reasoning_content or None
    return Message("assistant", content or message.refusal, reasoning, calls, name=message.name, parts=parts)


def _piece(data: Json, where: str) -> Piece:
    match read_kind(_PARTS, data, where, default="text"):
        case TextPart(text=text) | RefusalPart(refusal=text):
            return text
    if not data.get(kind := kind_of(data, where)):
        raise missing(f"{where}.{kind}")
    return data


def _call(data: Json, where: str) -> ToolCall:
    call = _Call.read(data, where)
    if call.custom:
        return ToolCall(call.id, call.custom.name, custom_arguments(call.custom.input))
    if not call.function:
        raise missing(f"{where}.function")
    return ToolCall(call.id, call.function.name, call.function.arguments)
