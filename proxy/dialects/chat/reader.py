"""A Chat Completions body becomes a `Request`."""

from functools import partial
from typing import Annotated, Literal, TypeVar

from pydantic import AliasChoices, Field

from engine_adapter import Json
from proxy.dialects.chat.conversation import read_message
from proxy.dialects.chat.writer import ChatWriter
from proxy.dialects.fields import (
    Budget,
    CommonFields,
    LogitBias,
    OutputFormat,
    ReasoningOptions,
    StopStrings,
    Thinking,
    TokenCount,
)
from proxy.dialects.flat_tools import AllowedTools, FlatTools, FunctionTool, Grammar, OpenAiChoice, check_hosted
from proxy.dialects.parts import as_written
from proxy.dialects.refusals import for_upstream
from proxy.dialects.wire import Integer, Name, Wire, each, invalid, kind_of, quoted, unsupported
from proxy.dialects.writer import Translation
from proxy.request import Message, Request, ToolChoice

T = TypeVar("T")

_SCHEMA = "response_format.json_schema"
_Limit = Annotated[Integer, Field(ge=-1)]


class _StreamOptions(Wire):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _Reasoning(ReasoningOptions):
    """OpenRouter's form, which gateways pass on."""

    enabled: bool | None = None
    max_tokens: Budget | None = None


class _Thinking(Thinking):
    effort: Name | None = None


class _ResponseFormat(Wire):
    type: Literal["text", "json_object", "json_schema", "structural_tag"] = "text"
    json_schema: Json | None = None
    flat_schema: Json | None = Field(default=None, alias="schema")
    """Where llama.cpp and SGLang also take it."""

    def output_format(self) -> OutputFormat:
        if self.type == "structural_tag":
            return OutputFormat()
        if self.type != "text" and self.flat_schema is not None and not self.json_schema:
            return OutputFormat.read({"type": "json_schema", "schema": self.flat_schema})
        return OutputFormat.read((self.json_schema or {}) | {"type": self.type}, _SCHEMA)


class _Body(CommonFields):
    messages: Annotated[list[Json], Field(min_length=1)]
    tools: list[Json] = Field(default_factory=list)
    tool_choice: OpenAiChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: _ResponseFormat = _ResponseFormat()
    max_completion_tokens: TokenCount | None = None
    max_tokens: _Limit | None = Field(default=None, validation_alias=AliasChoices("max_tokens", "n_predict"))
    n: Annotated[Integer, Field(ge=1)] = Field(default=1, validation_alias=AliasChoices("n", "n_cmpl"))
    stop: StopStrings = Field(default_factory=list)
    logit_bias: LogitBias = Field(default_factory=dict)
    logprobs: bool = False
    top_logprobs: _Limit = 0
    stream_options: _StreamOptions = _StreamOptions()
    reasoning_effort: Name | float | None = None
    reasoning: _Reasoning = _Reasoning()
    thinking: _Thinking = _Thinking()
    enable_thinking: bool | None = None
    thinking_token_budget: _Limit | None = None
    documents: list[Json] | None = None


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
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "it needs logprobs to be true")
    extra = for_upstream(body.unknown) | _for_the_server_to_judge(body, data)
    toolbox, output = _toolbox(body.tools), body.response_format.output_format()
    messages = [read_message(*message) for message in each(body.messages, "messages")]
    limit, budget = body.max_completion_tokens or body.max_tokens, body.thinking_token_budget
    effort = body.thinking.effort or body.reasoning_effort or body.reasoning.effort
    output_schema, options = output.output_schema(_SCHEMA), body.stream_options
    request = Request(
        model=body.model,
        messages=messages,
        tools=as_written(toolbox.tools, body.tools),
        tool_choice=_tool_choice(body.tool_choice, body.parallel_tool_calls),
        sampling=body.sampling(
            limit if limit and limit > 0 else None,
            logit_bias=body.logit_bias,
            logprobs=max(body.top_logprobs, 0) if body.logprobs else None,
        ),
        n=body.n,
        stop=body.stop,
        stream=body.stream,
        reports_progress=body.stream and options.continuous_usage_stats and options.include_usage,
        output_schema=output_schema,
        output_label=output.label,
        # Any other message is left for the server's chat route to continue.
        prefill=bool(extra.get("continue_final_message")) and _is_plain_answer(messages[-1]) and output_schema is None,
        thinking=_first(body.thinking.enabled, body.reasoning.enabled, body.enable_thinking),
        reasoning_effort=effort if isinstance(effort, str) else None,
        reasoning_budget=_first(
            body.thinking.budget_tokens, None if budget == -1 else budget, body.reasoning.max_tokens
        ),
        template_kwargs=body.chat_template_kwargs | ({"documents": body.documents} if body.documents else {}),
        extra=extra,
    )
    return Translation(request, partial(ChatWriter, request, toolbox, options.include_usage))


def _for_the_server_to_judge(body: _Body, data: Json) -> Json:
    """OpenAI's fields with values that only some servers take."""
    is_unusual = {
        "max_tokens": body.max_tokens in (0, -1) and not body.max_completion_tokens,
        "top_logprobs": body.top_logprobs == -1,
        "reasoning_effort": isinstance(body.reasoning_effort, float),
    }
    fields = {name: getattr(body, name) for name in is_unusual if is_unusual[name]}
    if body.response_format.type == "structural_tag":
        fields["response_format"] = data["response_format"]
    return fields


def _is_plain_answer(message: Message) -> bool:
    return message.role == "assistant" and isinstance(message.content, str) and not message.calls


def _first(*spellings: T | None) -> T | None:
    return next((value for value in spellings if value is not None), None)


def _toolbox(tools: list[Json]) -> FlatTools:
    """Tools of other types are run by a host that we are not, so the model is not told of them."""
    toolbox = FlatTools()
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
    if (mode := choice.get("type")) in ("none", "auto", "required"):
        return ToolChoice(mode, parallel=parallel)  # Not OpenAI's shape, but it has only one meaning.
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
