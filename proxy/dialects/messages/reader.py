"""A Messages body becomes a `Request`. Fields that we do not know are ignored: Claude Code adds some every month."""

from typing import Annotated, Literal

from pydantic import Field

from engine_adapter.contract import Json
from proxy.dialects.errors import THREAD_UNSUPPORTED
from proxy.dialects.fields import (
    CHAT_FIELDS,
    CommonFields,
    OutputFormat,
    Refusal,
    StopStrings,
    Thinking,
    TokenCount,
    refuse,
)
from proxy.dialects.messages.conversation import read_message, read_system
from proxy.dialects.messages.writer import MessagesWriter
from proxy.dialects.parts import Parts
from proxy.dialects.wire import Name, Wire, each, invalid, kind_of, missing, quoted, unsupported
from proxy.dialects.writer import Translation
from proxy.errors import ApiError
from proxy.request import Request, Tool, ToolChoice

_HOSTED = "it needs a service that only Anthropic runs"
_REFUSED = CHAT_FIELDS | {
    "compaction": Refusal(_HOSTED),
    "container": Refusal(_HOSTED),
    "mcp_servers": Refusal(_HOSTED, []),
    "resumption": Refusal(_HOSTED),
    "stop": Refusal("use stop_sequences"),
}


class _Tool(Wire):
    name: Name
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] = Field(default_factory=list)
    strict: bool = False

    @property
    def parameters(self) -> Json | None:
        """Templates know nothing of examples, but most show the whole schema, which has a keyword for them."""
        if self.input_schema is None or not self.input_examples:
            return self.input_schema
        return self.input_schema | {"examples": self.input_examples}


class _ToolChoice(Wire):
    type: Literal["none", "auto", "any", "tool"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool = False


class _OutputConfig(Wire):
    effort: Name | None = None
    format: OutputFormat | None = None


class _Body(CommonFields):
    messages: Annotated[list[Json], Field(min_length=1)]
    system: Parts = Field(default_factory=list)
    max_tokens: TokenCount | None = None
    stop_sequences: StopStrings = Field(default_factory=list)
    tools: list[Json] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: Thinking = Thinking()
    output_config: _OutputConfig = _OutputConfig()
    output_format: OutputFormat = OutputFormat()


def read(data: Json) -> Translation:
    translation = read_for_counting(data)
    if translation.request.sampling.max_tokens is None:
        raise missing("max_tokens")
    return translation


def read_for_counting(data: Json) -> Translation:
    if data.get("thread") is not None:
        message = "'thread' is not supported: send the whole conversation without it."
        raise ApiError(400, message, code=THREAD_UNSUPPORTED, param="thread")
    body = _Body.read(data)
    refuse(body.unknown, _REFUSED)
    turns = [turn for message in each(body.messages, "messages") for turn in read_message(*message)]
    if not turns:
        raise invalid("messages", "every message is empty")
    request = Request(
        model=body.model,
        messages=read_system(body.system, "system") + turns,
        tools=_tools(body.tools),
        tool_choice=_tool_choice(body.tool_choice, body.tools),
        sampling=body.sampling(body.max_tokens),
        stop=body.stop_sequences,
        stream=body.stream,
        output_schema=_output_schema(body),
        prefill=turns[-1].role == "assistant" and bool(turns[-1].content) and not turns[-1].calls,
        thinking=body.thinking.enabled,
        reasoning_effort=body.output_config.effort,
        reasoning_budget=body.thinking.budget_tokens,
        template_kwargs=body.chat_template_kwargs,
    )
    return Translation(request, MessagesWriter)


def _is_anthropics(tool: Json, where: str) -> bool:
    """Such a tool comes with no schema: only Anthropic's models know how to call it."""
    return kind_of(tool, where, default="custom") != "custom" and "input_schema" not in tool


def _tools(tools: list[Json]) -> list[Tool]:
    offered = (_Tool.read(*tool) for tool in each(tools, "tools") if not _is_anthropics(*tool))
    return [Tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in offered]


def _tool_choice(choice: _ToolChoice, tools: list[Json]) -> ToolChoice:
    parallel = not choice.disable_parallel_tool_use
    if choice.type != "tool":
        return ToolChoice("required" if choice.type == "any" else choice.type, parallel=parallel)
    if choice.name is None:
        raise missing("tool_choice.name")
    if any(tool.get("name") == choice.name and _is_anthropics(tool, where) for tool, where in each(tools, "tools")):
        raise unsupported("tool_choice", f"{quoted(choice.name)} is one of Anthropic's own tools")
    return ToolChoice("required", frozenset([choice.name]), parallel)


def _output_schema(body: _Body) -> Json | None:
    if body.output_config.format:
        return body.output_config.format.output_schema("output_config.format")
    return body.output_format.output_schema("output_format")
