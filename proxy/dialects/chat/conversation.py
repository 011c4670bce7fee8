"""Chat messages. Clients send back whatever their SDK gave them, so fields that we do not know are ignored."""

from typing import Literal

from pydantic import Field

from engine_adapter import Json
from proxy.dialects.flat_tools import custom_arguments
from proxy.dialects.parts import ContentPiece, JsonText, Parts, RefusalPart, TextPart, content_of, text_parts
from proxy.dialects.request_objects import Name, RequestObject, missing, read_by_type, type_of, unsupported, with_paths
from proxy.request import Message, ToolCall


class _ChatMediaPart(RequestObject):
    """An image, audio, video or file. It is passed on for the upstream's chat route to read."""


_PARTS: dict[str, type[RequestObject]] = {
    **dict.fromkeys(["text", "input_text", "output_text"], TextPart),
    "refusal": RefusalPart,
    **dict.fromkeys(["image_url", "input_audio", "audio_url", "video_url", "file"], _ChatMediaPart),
}


class _ChatFunctionCall(RequestObject):
    """The `function` of a past call."""

    name: Name
    arguments: JsonText = ""


class _ChatCustomCall(RequestObject):
    """The `custom` of a past call to a custom tool."""

    name: Name
    input: str = ""


class _ChatToolCall(RequestObject):
    """An entry of an assistant message's `tool_calls`."""

    id: str = ""
    function: _ChatFunctionCall | None = None
    custom: _ChatCustomCall | None = None


class _ChatMessage(RequestObject):
    """An entry of `messages`, of any role."""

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
    message = _ChatMessage.read(data, where)
    if message.function_call:
        raise unsupported(f"{where}.function_call", "use tool_calls")
    pieces = [_read_part(*part) for part in with_paths(message.content, f"{where}.content")]
    content, parts = content_of(pieces), text_parts(pieces)
    if message.role != "assistant":
        return Message(message.role, content, call_id=message.tool_call_id, name=message.name, parts=parts)
    calls = [_read_call(*call) for call in with_paths(message.tool_calls, f"{where}.tool_calls")]
    reasoning = message.reasoning or message.reasoning_content or None
    return Message("assistant", content or message.refusal, reasoning, calls, name=message.name, parts=parts)


def _read_part(data: Json, where: str) -> ContentPiece:
    match read_by_type(_PARTS, data, where, default="text"):
        case TextPart(text=text) | RefusalPart(refusal=text):
            return text
    if not data.get(kind := type_of(data, where)):
        raise missing(f"{where}.{kind}")
    return data


def _read_call(data: Json, where: str) -> ToolCall:
    call = _ChatToolCall.read(data, where)
    if call.custom:
        return ToolCall(call.id, call.custom.name, custom_arguments(call.custom.input))
    if not call.function:
        raise missing(f"{where}.function")
    return ToolCall(call.id, call.function.name, call.function.arguments)
