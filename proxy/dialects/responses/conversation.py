"""Responses items become Chat messages. The items that the model wrote in one turn become one message."""

from collections.abc import Iterable
from itertools import groupby
from typing import Literal

from pydantic import Field

from engine_adapter import Json
from proxy.dialects.flat_tools import FlatTools, custom_arguments
from proxy.dialects.parts import (
    AssistantTurn,
    ContentPiece,
    JsonText,
    Parts,
    RefusalPart,
    TextPart,
    content_of,
    file_part,
    image_part,
)
from proxy.dialects.request_objects import (
    Name,
    ObjectWithPath,
    RequestObject,
    invalid,
    read_by_type,
    unsupported,
    with_paths,
)
from proxy.dialects.responses import encrypted_content
from proxy.dialects.responses.tools import TOOL_ITEMS
from proxy.request import Message, ToolCall


class _InputImagePart(RequestObject):
    """An image. One that is given only by a file id is refused."""

    image_url: str | None = None
    detail: str | None = None


class _InputFilePart(RequestObject):
    """A file. One that is given only by an id or a URL is refused."""

    file_data: str | None = None
    filename: str = "file"


class _InputAudioPart(RequestObject):
    """Audio, in the same shape as on Chat."""

    input_audio: Json


class _InputMessage(RequestObject):
    """A `message` item, of any role."""

    role: Literal["system", "developer", "user", "assistant"]
    content: Parts = Field(default_factory=list)


class _InputAgentMessage(RequestObject):
    """An `agent_message` item, in which one of Codex's agents writes to another."""

    content: Parts


class _AgentPayloadPart(RequestObject):
    """The body of an agent's message. It is plain text, since Codex encrypts it only for OpenAI."""

    encrypted_content: str


class _InputReasoning(RequestObject):
    """A `reasoning` item: the model's past reasoning, in up to three forms."""

    content: list[TextPart] = Field(default_factory=list)
    summary: list[TextPart] = Field(default_factory=list)
    encrypted_content: str = ""


class _InputCall(RequestObject):
    """The fields that both kinds of past call have."""

    call_id: str
    name: Name
    namespace: str | None = None


class _InputFunctionCall(_InputCall):
    """A past call to a function."""

    arguments: JsonText = ""


class _InputCustomCall(_InputCall):
    """A past call to a custom tool."""

    input: str = ""


class _InputCallOutput(RequestObject):
    """The result of a past call of either kind."""

    call_id: str | None = None
    output: Parts = Field(default_factory=list)


class _SkippedItem(RequestObject):
    """An item that adds no message: a list of tools, which `tools.py` reads, or the record of a hosted search."""


_PARTS: dict[str, type[RequestObject]] = {
    **dict.fromkeys(["input_text", "output_text", "text"], TextPart),
    "refusal": RefusalPart,
    "input_image": _InputImagePart,
    "input_file": _InputFilePart,
    "input_audio": _InputAudioPart,
}
_AGENT_PARTS = _PARTS | {"encrypted_content": _AgentPayloadPart}
_ITEMS: dict[str, type[RequestObject]] = {
    "message": _InputMessage,
    "agent_message": _InputAgentMessage,
    "reasoning": _InputReasoning,
    "function_call": _InputFunctionCall,
    "custom_tool_call": _InputCustomCall,
    "function_call_output": _InputCallOutput,
    "custom_tool_call_output": _InputCallOutput,
    **dict.fromkeys([*TOOL_ITEMS, "tool_search_call", "web_search_call", "file_search_call"], _SkippedItem),
}


def read_items(items: Iterable[ObjectWithPath], tools: FlatTools) -> list[Message]:
    messages: list[Message] = []
    turn = AssistantTurn()
    previous: RequestObject | None = None
    for data, where in items:
        item = read_by_type(_ITEMS, data, where, default="message")
        if _ends_turn(item, previous, turn):
            messages += turn.messages()
            turn = AssistantTurn()
        match item:
            case _InputMessage(role="assistant"):
                turn.text.append(_assistant_text(item.content, f"{where}.content"))
            case _InputMessage():
                messages.append(Message(item.role, _content(item.content, f"{where}.content")))
            case _InputAgentMessage():
                messages.append(Message("user", _agent_content(item.content, f"{where}.content")))
            case _InputCallOutput():
                messages.append(Message("tool", _content(item.output, f"{where}.output"), call_id=item.call_id))
            case _InputReasoning():
                turn.reasoning.append(_reasoning_text(item, where))
            case _InputFunctionCall():
                turn.calls.append(ToolCall(item.call_id, tools.flat_name(item.name, item.namespace), item.arguments))
            case _InputCustomCall():
                arguments = custom_arguments(item.input)
                turn.calls.append(ToolCall(item.call_id, tools.flat_name(item.name, item.namespace), arguments))
        previous = item
    return messages + turn.messages()


def is_unfinished(item: Json, message: Message) -> bool:
    """Whether the last item is assistant text that the model is to continue. `message` is what that item became."""
    is_text = item.get("role") == message.role == "assistant" and bool(message.content) and not message.calls
    return is_text and item.get("status") in ("in_progress", "incomplete")


def _ends_turn(item: RequestObject, previous: RequestObject | None, turn: AssistantTurn) -> bool:
    """Whether the assistant's turn so far ends before this item."""
    if isinstance(item, _InputMessage) and item.role == "assistant":
        # One reply never has two messages in a row, so a second one starts a new turn. A turn with calls stays
        # open, because no other message may come between a call and its result.
        return isinstance(previous, _InputMessage) and not turn.calls
    return isinstance(item, _InputMessage | _InputAgentMessage | _InputCallOutput)


def _reasoning_text(item: _InputReasoning, where: str) -> str:
    """Clients differ in which of the three forms they send back, so we take the fullest that is there."""
    if text := "".join(part.text for part in item.content):
        return text
    try:
        return encrypted_content.decode(item.encrypted_content) or "\n\n".join(part.text for part in item.summary)
    except ValueError:
        raise invalid(f"{where}.encrypted_content", "it is damaged, or from a later release of tokensieve") from None


def _assistant_text(parts: list[Json], where: str) -> str:
    content = _content(parts, where)
    if not isinstance(content, str):
        raise invalid(where, "an assistant's message can hold only text")
    return content


def _content(parts: list[Json], where: str) -> str | list[Json]:
    return content_of(_read_part(*part) for part in with_paths(parts, where))


def _agent_content(parts: list[Json], where: str) -> str | list[Json]:
    """Codex splits one text into a heading and a payload, so texts in a row are joined with no newline."""
    pieces: list[ContentPiece] = []
    for kind, run in groupby((_read_part(*part, _AGENT_PARTS) for part in with_paths(parts, where)), type):
        members = list(run)
        pieces += ["".join(map(str, members))] if kind is str else members
    return content_of(pieces)


def _read_part(data: Json, where: str, models: dict[str, type[RequestObject]] = _PARTS) -> ContentPiece:
    match read_by_type(models, data, where, default="input_text"):
        case TextPart(text=text) | RefusalPart(refusal=text) | _AgentPayloadPart(encrypted_content=text):
            return text
        case _InputImagePart(image_url=str(url), detail=detail):
            return image_part(url, detail if detail in ("low", "high") else None)
        case _InputFilePart(file_data=str(data_url), filename=filename):
            return file_part(data_url, filename)
        case _InputAudioPart(input_audio=audio):
            return {"type": "input_audio", "input_audio": audio}
    raise unsupported(where, "there is no file store here, so send image_url or file_data")
