"""Anthropic's messages and blocks become Chat messages, in the order that they came."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from pydantic import Field

from engine_adapter import Json
from proxy.dialects.common_fields import ReasoningOptions
from proxy.dialects.messages.tools import TOOL_CHANGES
from proxy.dialects.parts import (
    AssistantTurn,
    ContentPiece,
    JsonText,
    Parts,
    TextPart,
    content_of,
    file_part,
    image_part,
)
from proxy.dialects.request_objects import Name, ObjectWithPath, RequestObject, read_by_type, type_of, with_paths
from proxy.request import Message, ToolCall

# Claude Code opens its system prompt with this line. It varies between requests, which would defeat the prefix cache.
_ATTRIBUTION_LINE = "x-anthropic-billing-header:"


class _AnthropicMessage(RequestObject):
    """An entry of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: Parts = Field(default_factory=list)


class _SystemMessageOptions(RequestObject):
    """The fields that a system message may have besides its content."""

    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: ReasoningOptions = ReasoningOptions()


class _MediaBlock(RequestObject):
    """An `image` or `document` block."""

    source: Json
    title: str = ""
    context: str = ""


class _SearchResultBlock(RequestObject):
    """A `search_result` block, which the client's own search found."""

    source: str
    title: str
    content: Parts


class _ToolReferenceBlock(RequestObject):
    """A `tool_reference` block, by which the result of a search for tools names one."""

    tool_name: str


class _Base64Source(RequestObject):
    """The `source` of an image or a PDF that is in the request."""

    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class _UrlSource(RequestObject):
    """The `source` of an image that is at a URL."""

    url: str


class _TextSource(RequestObject):
    """The `source` of a document that is plain text."""

    data: str


class _BlocksSource(RequestObject):
    """The `source` of a document that is made of further blocks."""

    content: Parts


class _ThinkingBlock(RequestObject):
    """The model's past reasoning. Its signature is not checked."""

    thinking: str = ""


class _ToolUseBlock(RequestObject):
    """A past call."""

    id: str
    name: Name
    input: JsonText = "{}"


class _ToolResultBlock(RequestObject):
    """The result of a past call."""

    tool_use_id: str
    content: Parts = Field(default_factory=list)
    is_error: bool = False


class _SkippedBlock(RequestObject):
    """A block that only Anthropic's own models can read. It is left out of the prompt."""


_CONTENT_BLOCKS: dict[str, type[RequestObject]] = {
    "text": TextPart,
    "image": _MediaBlock,
    "document": _MediaBlock,
    "search_result": _SearchResultBlock,
    "tool_reference": _ToolReferenceBlock,
}
_IMAGE_SOURCES: dict[str, type[_Base64Source | _UrlSource]] = {"base64": _Base64Source, "url": _UrlSource}
_DOCUMENT_SOURCES: dict[str, type[RequestObject]] = {
    "base64": _Base64Source,
    "text": _TextSource,
    "content": _BlocksSource,
}
_ASSISTANT_BLOCKS: dict[str, type[RequestObject]] = {
    "text": TextPart,
    "thinking": _ThinkingBlock,
    "tool_use": _ToolUseBlock,
    **dict.fromkeys(["redacted_thinking", "server_tool_use", "web_search_tool_result"], _SkippedBlock),
}


class MessagesConversation(NamedTuple):
    """All that a request's `messages` hold: the conversation, and the changes that system messages make."""

    messages: list[Message]
    tool_changes: list[ObjectWithPath]
    effort: str | None
    """The reasoning effort that a system message set last."""


def read_conversation(entries: Iterable[ObjectWithPath]) -> MessagesConversation:
    read = [(_AnthropicMessage.read(data, where), data, where) for data, where in entries]
    last_user = max((at for at, (message, *_) in enumerate(read) if message.role == "user"), default=-1)
    messages: list[Message] = []
    tool_changes: list[ObjectWithPath] = []
    effort = None
    for at, (message, data, where) in enumerate(read):
        if message.role == "user":
            messages += _read_user(message.content, f"{where}.content")
        elif message.role == "assistant":
            messages += _read_assistant(message.content, f"{where}.content")
        else:
            options = _SystemMessageOptions.read(data, where)
            effort = options.output_config.effort or effort
            blocks = list(with_paths(message.content, f"{where}.content"))
            tool_changes += [block for block in blocks if type_of(*block) in TOOL_CHANGES]
            if options.clear_at == "never" or at > last_user:
                messages += read_system(block for block in blocks if type_of(*block) not in TOOL_CHANGES)
    return MessagesConversation(messages, tool_changes, effort)


def read_system(blocks: Iterable[ObjectWithPath]) -> list[Message]:
    texts = [read_by_type({"text": TextPart}, *block).text for block in blocks]
    if texts and texts[0].startswith(_ATTRIBUTION_LINE):
        texts[0] = texts[0].partition("\n")[2]
    text = content_of(filter(None, texts))
    return [Message("system", text)] if text else []


def _read_assistant(blocks: list[Json], where: str) -> list[Message]:
    turn = AssistantTurn()
    for block in with_paths(blocks, where):
        match read_by_type(_ASSISTANT_BLOCKS, *block):
            case TextPart(text=text):
                turn.text.append(text)
            case _ThinkingBlock(thinking=text):
                turn.reasoning.append(text)
            case _ToolUseBlock(id=call_id, name=name, input=arguments):
                turn.calls.append(ToolCall(call_id, name, arguments))
    return turn.messages()


def _read_user(blocks: list[Json], where: str) -> list[Message]:
    """Each tool result becomes a message of its own. They come first, since templates expect them after the calls."""
    results: list[Message] = []
    pieces: list[ContentPiece] = []
    for data, path in with_paths(blocks, where):
        if type_of(data, path) == "tool_result":
            results.append(_read_result(data, path))
        else:
            pieces += _read_block(data, path)
    if results and not pieces:
        return results
    return [*results, Message("user", content_of(pieces))]


def _read_result(data: Json, where: str) -> Message:
    result = _ToolResultBlock.read(data, where)
    pieces = list(_read_blocks(result.content, f"{where}.content"))
    if result.is_error:
        pieces.insert(0, "Error:")  # Templates have no flag for a failed call, so the model is told in words.
    return Message("tool", content_of(pieces), call_id=result.tool_use_id)


def _read_blocks(blocks: list[Json], where: str) -> Iterator[ContentPiece]:
    for block in with_paths(blocks, where):
        yield from _read_block(*block)


def _read_block(data: Json, where: str) -> Iterator[ContentPiece]:
    match read_by_type(_CONTENT_BLOCKS, data, where):
        case TextPart(text=text) | _ToolReferenceBlock(tool_name=text):
            yield text
        case _SearchResultBlock(source=source, title=title, content=content):
            yield f"{title} ({source})"
            yield from _read_blocks(content, f"{where}.content")
        case _MediaBlock(source=image) if data["type"] == "image":
            yield image_part(read_by_type(_IMAGE_SOURCES, image, f"{where}.source").url)
        case _MediaBlock() as document:
            yield from _read_document(document, f"{where}.source")


def _read_document(document: _MediaBlock, where: str) -> Iterator[ContentPiece]:
    yield from filter(None, [document.title, document.context])
    match read_by_type(_DOCUMENT_SOURCES, document.source, where):
        case _TextSource(data=text):
            yield text
        case _BlocksSource(content=content):
            yield from _read_blocks(content, f"{where}.content")
        case _Base64Source(url=url):
            yield file_part(url, "document.pdf")
