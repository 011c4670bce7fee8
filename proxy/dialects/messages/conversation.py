"""Anthropic's messages and blocks become Chat messages, in the order that they came."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from pydantic import Field

from engine_adapter import Json
from proxy.dialects.fields import ReasoningOptions
from proxy.dialects.messages.tools import TOOL_CHANGES, Located
from proxy.dialects.parts import AssistantTurn, JsonText, Parts, Piece, TextPart, content_of, file_part, image_part
from proxy.dialects.wire import Name, Wire, each, kind_of, read_kind
from proxy.request import Message, ToolCall

# Claude Code opens its system prompt with this line. It varies between requests, which would defeat the prefix cache.
_ATTRIBUTION = "x-anthropic-billing-header:"


class _Message(Wire):
    role: Literal["user", "assistant", "system"]
    content: Parts = Field(default_factory=list)


class _Scope(Wire):
    """What a system message may have besides content."""

    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: ReasoningOptions = ReasoningOptions()


class _Sourced(Wire):
    source: Json
    title: str = ""
    context: str = ""


class _SearchResult(Wire):
    source: str
    title: str
    content: Parts


class _ToolReference(Wire):
    tool_name: str


class _Encoded(Wire):
    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class _Linked(Wire):
    url: str


class _PlainText(Wire):
    data: str


class _Nested(Wire):
    content: Parts


class _Thinking(Wire):
    thinking: str = ""


class _ToolUse(Wire):
    id: str
    name: Name
    input: JsonText = "{}"


class _ToolResult(Wire):
    tool_use_id: str
    content: Parts = Field(default_factory=list)
    is_error: bool = False


class _Sealed(Wire):
    """Only Anthropic's own models can read it."""


_CONTENT: dict[str, type[Wire]] = {
    "text": TextPart,
    "image": _Sourced,
    "document": _Sourced,
    "search_result": _SearchResult,
    "tool_reference": _ToolReference,
}
_IMAGE_SOURCES: dict[str, type[_Encoded | _Linked]] = {"base64": _Encoded, "url": _Linked}
_DOCUMENT_SOURCES: dict[str, type[Wire]] = {"base64": _Encoded, "text": _PlainText, "content": _Nested}
_ASSISTANT_BLOCKS: dict[str, type[Wire]] = {
    "text": TextPart,
    "thinking": _Thinking,
    "tool_use": _ToolUse,
    **dict.fromkeys(["redacted_thinking", "server_tool_use", "web_search_tool_result"], _Sealed),
}


class Conversation(NamedTuple):
    turns: list[Message]
    tool_changes: Located
    effort: str | None
    """The last that a system message set."""


def read_conversation(messages: Iterable[tuple[Json, str]]) -> Conversation:
    read = [(_Message.read(data, where), data, where) for data, where in messages]
    last_user = max((at for at, (message, *_) in enumerate(read) if message.role == "user"), default=-1)
    turns: list[Message] = []
    changes: Located = []
    effort = None
    for at, (message, data, where) in enumerate(read):
        if message.role != "system":
            turns += (_read_user if message.role == "user" else _read_assistant)(message.content, f"{where}.content")
            continue
        scope, blocks = _Scope.read(data, where), list(each(message.content, f"{where}.content"))
        effort = scope.output_config.effort or effort
        changes += [block for block in blocks if kind_of(*block) in TOOL_CHANGES]
        if scope.clear_at == "never" or at > last_user:
            turns += read_system(block for block in blocks if kind_of(*block) not in TOOL_CHANGES)
    return Conversation(turns, changes, effort)


def read_system(blocks: Iterable[tuple[Json, str]]) -> list[Message]:
    texts = [read_kind({"text": TextPart}, *block).text for block in blocks]
    if texts and texts[0].startswith(_ATTRIBUTION):
        texts[0] = texts[0].partition("\n")[2]
    text = content_of(filter(None, texts))
    return [Message("system", text)] if text else []


def _read_assistant(blocks: list[Json], where: str) -> list[Message]:
    turn = AssistantTurn()
    for block in each(blocks, where):
        match read_kind(_ASSISTANT_BLOCKS, *block):
            case TextPart(text=text):
                turn.text.append(text)
            case _Thinking(thinking=text):
                turn.reasoning.append(text)
            case _ToolUse(id=call_id, name=name, input=arguments):
                turn.calls.append(ToolCall(call_id, name, arguments))
    return turn.messages()


def _read_user(blocks: list[Json], where: str) -> list[Message]:
    """Results come first, since templates expect them right after their calls."""
    results: list[Message] = []
    pieces: list[Piece] = []
    for data, path in each(blocks, where):
        if kind_of(data, path) == "tool_result":
            results.append(_read_result(data, path))
        else:
            pieces += _pieces(data, path)
    return [*results, Message("user", content_of(pieces))] if pieces or not results else results


def _read_result(data: Json, where: str) -> Message:
    result = _ToolResult.read(data, where)
    # Templates have no flag for a failed call, so the model is told in words.
    pieces = [*(["Error:"] if result.is_error else []), *_all_pieces(result.content, f"{where}.content")]
    return Message("tool", content_of(pieces), call_id=result.tool_use_id)


def _all_pieces(blocks: list[Json], where: str) -> Iterator[Piece]:
    for block in each(blocks, where):
        yield from _pieces(*block)


def _pieces(data: Json, where: str) -> Iterator[Piece]:
    match read_kind(_CONTENT, data, where):
        case TextPart(text=text) | _ToolReference(tool_name=text):
            yield text
        case _SearchResult(source=source, title=title, content=content):
            yield f"{title} ({source})"
            yield from _all_pieces(content, f"{where}.content")
        case _Sourced(source=image) if data["type"] == "image":
            yield image_part(read_kind(_IMAGE_SOURCES, image, f"{where}.source").url)
        case _Sourced() as document:
            yield from _document_pieces(document, f"{where}.source")


def _document_pieces(document: _Sourced, where: str) -> Iterator[Piece]:
    yield from filter(None, [document.title, document.context])
    match read_kind(_DOCUMENT_SOURCES, document.source, where):
        case _PlainText(data=text):
            yield text
        case _Nested(content=content):
            yield from _all_pieces(content, f"{where}.content")
        case _Encoded(url=url):
            yield file_part(url, "document.pdf")
