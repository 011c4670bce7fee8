"""A Chat Completions body becomes a `Request`."""

from functools import partial
from typing import Annotated, Literal, TypeVar

from pydantic import Field

from engine_adapter.contract import Json
from proxy.dialects.chat.conversation import read_message
from proxy.dialects.chat.extensions import for_upstream
from proxy.dialects.chat.writer import ChatWriter
from proxy.dialects.fields import (
    Budget,
    CommonFields,
    OutputFormat,
    ReasoningOptions,
    StopStrings,
    Thinking,
    TokenCount,
)
from proxy.dialects.toolbox import AllowedTools, FunctionTool, Grammar, OpenAiChoice, Toolbox, check_hosted
from proxy.dialects.wire import Integer, Name, Wire, each, invalid, kind_of, quoted, unsupported
from proxy.dialects.writer import Translation
from proxy.request import Request, ToolChoice

T = TypeVar("T")

_SCHEMA = "response_format.json_schema"
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class _StreamOptions(Wire):
    include_usage: bool = False


class _Reasoning(ReasoningOptions):
    """OpenRouter's form, which gateways pass on."""

    enabled: bool | None = None
    max_tokens: Budget | None = None


class _ResponseFormat(Wire):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json | None = None


class _Body(CommonFields):
    messages: Annotated[list[Json], Field(min_length=1)]
    tools: list[Json] = Field(default_factory=list)
    tool_choice: OpenAiChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: _ResponseFormat = _ResponseFormat()
    max_completion_tokens: TokenCount | None = None
    max_tokens: TokenCount | None = None
    n: Annotated[Integer, Field(ge=1)] = 1
    stop: StopStrings = Field(default_factory=list)
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict)
    logprobs: bool = False
    top_logprobs: Annotated[Integer, Field(ge=0, le=20)] = 0
    stream_options: _StreamOptions = _StreamOptions()
    reasoning_effort: Name | None = None
    reasoning: _Reasoning = _Reasoning()
    thinking: Thinking = Thinking()
    thinking_token_budget: Budget | None = None


class _CustomFormat(Wire):
    grammar: Grammar | None = None


class _CustomTool(Wire):
    name: Name
    description: str | None = None
    format: _CustomFormat = _CustomFormat()


class _Named(Wire):
    name: Name


def read(data: Json) -> Translation:
    body = _Body.read(data)
    extra = for_upstream(body.unknown)
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "it needs logprobs to be true")
    toolbox = _toolbox(body.tools)
    output = OutputFormat.read((body.response_format.json_schema or {}) | {"type": body.response_format.type}, _SCHEMA)
    request = Request(
        model=body.model,
        messages=[read_message(*message) for message in each(body.messages, "messages")],
        tools=toolbox.tools,
        tool_choice=_tool_choice(body.tool_choice, body.parallel_tool_calls),
        sampling=body.sampling(
            body.max_completion_tokens or body.max_tokens,
            logit_bias={int(token): bias for token, bias in body.logit_bias.items()} or None,
            logprobs=body.top_logprobs if body.logprobs else None,
        ),
        n=body.n,
        stop=body.stop,
        stream=body.stream,
        output_schema=output.output_schema(_SCHEMA),
        output_label=output.label,
        thinking=_first(body.thinking.enabled, body.reasoning.enabled),
        reasoning_effort=body.reasoning_effort or body.reasoning.effort,
        reasoning_budget=_first(body.thinking.budget_tokens, body.thinking_token_budget, body.reasoning.max_tokens),
        template_kwargs=body.chat_template_kwargs,
        extra=extra,
    )
    return Translation(request, partial(ChatWriter, request, toolbox, body.stream_options.include_usage))


def _first(*spellings: T | None) -> T | None:
    return next((value for value in spellings if value is not None), None)


def _toolbox(tools: list[Json]) -> Toolbox:
    """Tools of other types are run by a host that we are not, so the model is not told of them."""
    toolbox = Toolbox()
    for data, where in each(tools, "tools"):
        kind = kind_of(data, where, default="function")
        if kind == "function":
            toolbox.add_function(FunctionTool.read(data.get(kind), f"{where}.function"))
        elif kind == "custom":
            tool = _CustomTool.read(data.get(kind), f"{where}.custom")
            toolbox.add_custom(tool.name, tool.description, tool.format.grammar)
        else:
            check_hosted(data, where)
    return toolbox


def _tool_choice(choice: OpenAiChoice, parallel: bool) -> ToolChoice:
    if isinstance(choice, str):
        return ToolChoice(choice, parallel=parallel)
    if choice.get("type") != "allowed_tools":
        return ToolChoice("required", frozenset([_tool_name(choice, "tool_choice")]), parallel)
    allowed = AllowedTools.read(choice.get("allowed_tools"), "tool_choice.allowed_tools")
    names = frozenset(_tool_name(*tool) for tool in each(allowed.tools, "tool_choice.allowed_tools.tools"))
    return ToolChoice(allowed.mode, names, parallel)


def _tool_name(data: Json, where: str) -> str:
    kind = kind_of(data, where, default="function")
    if kind not in ("function", "custom"):
        raise unsupported(where, f"a tool of type {quoted(kind)} cannot be run here")
    return _Named.read(data.get(kind), f"{where}.{kind}").name
