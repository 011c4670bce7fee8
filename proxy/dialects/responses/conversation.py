"""Responses items become Chat messages. The items that the model wrote in one turn become one message."""

from collections.abc import Iterable
from itertools import groupby
from typing import Literal

from pydantic import Field

from engine_adapter import Json
from proxy.dialects.flat_tools import FlatTools, custom_arguments
from proxy.dialects.parts import (
    AssistantTurn,
    JsonText,
    Parts,
    Piece,
    RefusalPart,
    TextPart,
    content_of,
    file_part,
    image_part,
)
from proxy.dialects.responses import envelope
from proxy.dialects.responses.tools import TOOL_ITEMS
from proxy.dialects.wire import Name, Wire, each, invalid, read_kind, unsupported
from proxy.request import Message, ToolCall


class _Image(Wire):
    image_url: str | None = None
    detail: str | None = None


class _File(Wire):
    file_data: str | None = None
    filename: str = "file"


class _Audio(Wire):
    input_audio: Json


class _Message(Wire):
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts = Field(default_factory=list)


class _AgentMessage(Wire):
    """What one of Codex's agents tells another."""

    content: Parts


class _Payload(Wire):
    """For any provider but OpenAI, Codex puts plain text here."""

    encrypted_content: str


class _Reasoning(Wire):
    content: list[TextPart] = Field(default_factory=list)
    summary: list[TextPart] = Field(default_factory=list)
    encrypted_content: str = ""


class _Call(Wire):
    call_id: str
    name: Name
    namespace: str | None = None


class _FunctionCall(_Call):
    arguments: JsonText = ""


class _CustomCall(_Call):
    input: str = ""


class _Output(Wire):
    call_id: str | None = None
    output: Parts = Field(default_factory=list)


class _Unspoken(Wire):
    """Not part of the conversation's text: more tools, or a host's note of a search that the answer reports."""


_PARTS: dict[str, type[Wire]] = {
    **dict.fromkeys(["input_text", "output_text", "text"], TextPart),
    "refusal": RefusalPart,
    "input_image": _Image,
    "input_file": _File,
    "input_audio": _Audio,
}
_AGENT_PARTS = _PARTS | {"encrypted_content": _Payload}
_ITEMS: dict[str, type[Wire]] = {
    "message": _Message,
    "agent_message": _AgentMessage,
    "reasoning": _Reasoning,
    "function_call": _FunctionCall,
    "custom_tool_call": _CustomCall,
    "function_call_output": _Output,
    "custom_tool_call_output": _Output,
    **dict.fromkeys([*TOOL_ITEMS, "tool_search_call", "web_search_call", "file_search_call"], _Unspoken),
}


def read_items(items: Iterable[tuple[Json, str]], toolbox: FlatTools) -> list[Message]:
    messages: list[Message] = []
    turn = AssistantTurn()
    previous: Wire | None = None
    for data, where in items:
        item = read_kind(_ITEMS, data, where, default="message")
        if _ends_turn(item, previous, turn):
            messages += turn.messages()
            turn = AssistantTurn()
        match item:
            case _Message(role="assistant"):
                turn.text.append(_assistant_text(item.content, f"{where}.content"))
            case _Message():
                messages.append(Message(item.role, _content(item.content, f"{where}.content")))
            case _AgentMessage():
                messages.append(Message("user", _agent_content(item.content, f"{where}.content")))
            case _Output():
                messages.append(Message("tool", _content(item.output, f"{where}.output"), call_id=item.call_id))
            case _Reasoning():
                turn.reasoning.append(_reasoning(item, where))
            case _FunctionCall() | _CustomCall():
                arguments = item.arguments if isinstance(item, _FunctionCall) else custom_arguments(item.input)
                turn.calls.append(ToolCall(item.call_id, toolbox.flat_name(item.name, item.namespace), arguments))
        previous = item
    return messages + turn.messages()


def is_unfinished(item: Json, message: Message) -> bool:
    """Whether the last item, which ended up in `message`, is text of the model's for it to go on with."""
    is_text = item.get("role") == message.role == "assistant" and bool(message.content) and not message.calls
    return is_text and item.get("status") in ("in_progress", "incomplete")


def _ends_turn(item: Wire, previous: Wire | None, turn: AssistantTurn) -> bool:
    if isinstance(item, _Message) and item.role == "assistant":
        # One reply never holds two messages in a row. Still, nothing may come between calls and their results.
        return isinstance(previous, _Message) and not turn.calls
    return isinstance(item, _Message | _AgentMessage | _Output)


def _reasoning(item: _Reasoning, where: str) -> str:
    """Each client sends back a different one of the three forms. The fullest wins."""
    if text := "".join(part.text for part in item.content):
        return text
    try:
        return envelope.unwrap(item.encrypted_content) or "\n\n".join(part.text for part in item.summary)
    except ValueError:
        raise invalid(f"{where}.encrypted_content", "it is damaged, or from a later release of tokensieve") from None


def _assistant_text(parts: list[Json], where: str) -> str:
    content = _content(parts, where)
    if not isinstance(content, str):
        raise invalid(where, "an assistant's message can hold only text")
    return content


def _content(parts: list[Json], where: str) -> str | list[Json]:
    return content_of(_piece(*part) for part in each(parts, where))


def _agent_content(parts: list[Json], where: str) -> str | list[Json]:
    """A heading and its payload are one text, so nothing goes between them."""
    pieces: list[Piece] = []
    for kind, run in groupby((_piece(*part, _AGENT_PARTS) for part in each(parts, where)), type):
        members = list(run)
        pieces += ["".join(map(str, members))] if kind is str else members
    return content_of(pieces)


def _piece(data: Json, where: str, kinds: dict[str, type[Wire]] = _PARTS) -> Piece:
    match read_kind(kinds, data, where, default="input_text"):
        case TextPart(text=text) | RefusalPart(refusal=text) | _Payload(encrypted_content=text):
            return text
        case _Image(image_url=str(url), detail=detail):
            return image_part(url, detail if detail in ("low", "high") else None)
        case _File(file_data=str(data_url), filename=filename):
            return file_part(data_url, filename)
        case _Audio(input_audio=audio):
            return {"type": "input_audio", "input_audio": audio}
    raise unsupported(where, "there is no file store here, so send image_url or file_data")
