"""A Messages body becomes a `Request`. Fields that we do not know are ignored: Claude Code adds some every month."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from engine_adapter import Json
from proxy.dialects.errors import THREAD_UNSUPPORTED
from proxy.dialects.fields import (
    CHAT_FIELDS,
    Budget,
    CommonFields,
    OutputFormat,
    ReasoningOptions,
    Refusal,
    StopStrings,
    Thinking,
    refuse,
)
from proxy.dialects.messages.conversation import read_conversation, read_system
from proxy.dialects.messages.tools import Choice, read_tool_choice, read_tools, tools_on_offer
from proxy.dialects.messages.writer import MessagesWriter, WarmingWriter
from proxy.dialects.parts import Parts
from proxy.dialects.server_fields import ON_MESSAGES, server_fields
from proxy.dialects.wire import each, invalid, missing
from proxy.dialects.writer import Translation
from proxy.errors import ApiError
from proxy.request import Request

_HOSTED = "it needs a service that only Anthropic runs"
_REFUSED = CHAT_FIELDS | {
    "compaction": Refusal(_HOSTED),
    "container": Refusal(_HOSTED),
    "mcp_servers": Refusal(_HOSTED, []),
    "resumption": Refusal(_HOSTED),
    "stop": Refusal("use stop_sequences"),
}


class _OutputConfig(ReasoningOptions):
    format: OutputFormat | None = None


class _Body(CommonFields):
    messages: Annotated[list[Json], Field(min_length=1)]
    system: Parts = Field(default_factory=list)
    max_tokens: Budget | None = None
    stop_sequences: StopStrings = Field(default_factory=list)
    tools: list[Json] = Field(default_factory=list)
    tool_choice: Choice = Choice()
    thinking: Thinking = Thinking()
    output_config: _OutputConfig = _OutputConfig()
    output_format: OutputFormat = OutputFormat()


def read(data: Json) -> Translation:
    translation = read_for_counting(data)
    request = translation.request
    if request.sampling.max_tokens is None:
        raise missing("max_tokens")
    if request.sampling.max_tokens == 0:
        # This asks only that the prompt be cached. Engines write at least one token, which is then left out.
        return Translation(replace(request, sampling=replace(request.sampling, max_tokens=1)), WarmingWriter)
    return translation


def read_for_counting(data: Json) -> Translation:
    if data.get("thread") is not None:
        message = "'thread' is not supported: send the whole conversation without it."
        raise ApiError(400, message, code=THREAD_UNSUPPORTED, param="thread")
    body = _Body.read(data)
    refuse(body.unknown, _REFUSED)
    turns, tool_changes, effort = read_conversation(each(body.messages, "messages"))
    if not turns:
        raise invalid("messages", "every message is empty")
    offered = tools_on_offer(body.tools, tool_changes)
    request = Request(
        model=body.model,
        messages=read_system(each(body.system, "system")) + turns,
        tools=read_tools(offered),
        tool_choice=read_tool_choice(body.tool_choice, offered),
        sampling=body.sampling(body.max_tokens),
        stop=body.stop_sequences,
        stream=body.stream,
        output_schema=_output_schema(body),
        prefill=turns[-1].role == "assistant" and bool(turns[-1].content) and not turns[-1].calls,
        thinking=body.thinking.enabled,
        reasoning_effort=effort or body.output_config.effort,
        reasoning_budget=body.thinking.budget_tokens,
        template_kwargs=body.chat_template_kwargs,
        extra=server_fields(data, ON_MESSAGES),
    )
    return Translation(request, MessagesWriter)


def _output_schema(body: _Body) -> Json | None:
    if body.output_config.format:
        return body.output_config.format.output_schema("output_config.format")
    return body.output_format.output_schema("output_format")
