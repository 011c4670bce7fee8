"""A Responses body, with the stored items that it refers to, becomes a `Request`."""

from functools import partial
from typing import Annotated

from pydantic import BeforeValidator, Field

from engine_adapter.contract import Json
from proxy.dialects.fields import (
    CHAT_FIELDS,
    CommonFields,
    OutputFormat,
    ReasoningOptions,
    Refusal,
    StopStrings,
    TokenCount,
    refuse,
)
from proxy.dialects.responses.archive import Archive
from proxy.dialects.responses.conversation import read_items
from proxy.dialects.responses.tools import OFFERED, read_tool_choice, read_tools
from proxy.dialects.responses.writer import ResponsesWriter
from proxy.dialects.toolbox import OpenAiChoice
from proxy.dialects.wire import Name, Wire, each, missing, unsupported
from proxy.dialects.writer import Translation
from proxy.offload import offloaded
from proxy.request import Message, Request

_HOSTED = "it needs a service that only OpenAI runs"
_LOGPROBS = "log-probabilities are served on /v1/chat/completions"
_REFUSED = CHAT_FIELDS | {
    "background": Refusal("a response runs only while its client waits", False),
    "conversation": Refusal("use previous_response_id, or send the whole history"),
    "max_tokens": Refusal("use max_output_tokens"),
    "messages": Refusal("use input"),
    "moderation": Refusal(_HOSTED),
    "prompt": Refusal(_HOSTED),
    "top_logprobs": Refusal(_LOGPROBS, 0),
}

FIELD_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
"""The core and the engines blame fields by their names in Chat."""


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class _Text(Wire):
    format: OutputFormat = OutputFormat()


class _Reference(Wire):
    id: Name


class _Body(CommonFields):
    input: Annotated[list[Json], BeforeValidator(_as_items)] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[Json] = Field(default_factory=list)
    tool_choice: OpenAiChoice = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: TokenCount | None = None
    stop: StopStrings = Field(default_factory=list)
    reasoning: ReasoningOptions = ReasoningOptions()
    text: _Text = _Text()
    include: list[str] = Field(default_factory=list)
    metadata: dict[str, str] = Field(default_factory=dict)


async def read(data: Json, size: int, archive: Archive) -> Translation:
    body = _Body.read(data)
    refuse(body.unknown, _REFUSED)
    if "message.output_text.logprobs" in body.include:
        raise unsupported("include", _LOGPROBS)
    earlier = await archive.conversation(body.previous_response_id) if body.previous_response_id else []
    stored = await archive.items(_references(body.input))
    items = [stored.get(position, item) for position, item in enumerate(body.input)]
    return await offloaded(partial(_translate, data, body, earlier, items, archive), size=size + archive.bytes_read)


def _references(items: list[Json]) -> dict[int, str]:
    """A reference may leave out its type, as a message may."""
    return {
        position: _Reference.read(item, f"input[{position}]").id
        for position, item in enumerate(items)
        if item.get("type") == "item_reference" or (not item.get("type") and "id" in item and "role" not in item)
    }


def _translate(data: Json, body: _Body, earlier: list[Json], items: list[Json], archive: Archive) -> Translation:
    located = [*each(earlier, "previous_response_id"), *each(items, "input")]
    toolbox = read_tools(body.tools, located)
    messages = [Message("system", body.instructions)] if body.instructions else []
    messages += read_items(located, toolbox)
    if not messages:
        raise missing("input")
    request = Request(
        model=body.model,
        messages=messages,
        tools=toolbox.tools,
        tool_choice=read_tool_choice(body.tool_choice, body.parallel_tool_calls, toolbox),
        sampling=body.sampling(body.max_output_tokens),
        stop=body.stop,
        stream=body.stream,
        output_schema=body.text.format.output_schema("text.format"),
        output_label=body.text.format.label,
        reasoning_effort=body.reasoning.effort,
        template_kwargs=body.chat_template_kwargs,
    )
    is_stored = body.store and archive.enabled
    save = partial(archive.save, input_items=earlier + items) if is_stored else None
    return Translation(request, partial(ResponsesWriter, _echo(data, body) | {"store": is_stored}, toolbox, save))


def _echo(data: Json, body: _Body) -> Json:
    """The settings that a response repeats. Hosted tools were not offered, and may hold a client's secrets."""
    return {
        "background": False,
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "previous_response_id": body.previous_response_id,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "temperature": body.temperature,
        "text": {"format": (data.get("text") or {}).get("format") or {"type": "text"}},
        "tool_choice": body.tool_choice,
        "tools": [tool for tool in body.tools if tool["type"] in OFFERED],
        "top_p": body.top_p,
        "truncation": "disabled",
    }
