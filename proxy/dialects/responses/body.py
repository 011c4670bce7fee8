"""The fields of a Responses request, and what the response repeats of them."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from engine_adapter import Json
from proxy.dialects.fields import (
    Budget,
    CommonFields,
    LogitBias,
    OutputFormat,
    ReasoningOptions,
    StopStrings,
    TokenCount,
    TopLogprobs,
)
from proxy.dialects.flat_tools import OpenAiChoice
from proxy.dialects.responses.tools import echo_tool_choice, echo_tools
from proxy.dialects.wire import Wire


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class _Text(Wire):
    format: OutputFormat = OutputFormat()


class _Reasoning(ReasoningOptions):
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class Body(CommonFields):
    input: Annotated[list[Json], BeforeValidator(_as_items)] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[Json] = Field(default_factory=list)
    tool_choice: OpenAiChoice = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: TokenCount | None = None
    stop: StopStrings = Field(default_factory=list)
    logit_bias: LogitBias = Field(default_factory=dict)
    top_logprobs: TopLogprobs = 0
    reasoning: _Reasoning = _Reasoning()
    thinking_token_budget: Budget | None = None
    text: _Text = _Text()
    include: list[str] = Field(default_factory=list)
    metadata: dict[str, str] = Field(default_factory=dict)
    request_id: Annotated[str, Field(max_length=256)] = ""

    @property
    def logprobs(self) -> int | None:
        return self.top_logprobs if "message.output_text.logprobs" in self.include else None


def echo(body: Body, data: Json) -> Json:
    """Every setting is required, and sampling must be numbers. The engine's defaults are unknown, so OpenAI's stand."""

    def ignored(name: str, kind: type) -> object:
        return data[name] if type(data.get(name)) is kind else None

    return {
        "background": False,
        "frequency_penalty": body.frequency_penalty or 0.0,
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "max_tool_calls": ignored("max_tool_calls", int),
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "presence_penalty": body.presence_penalty or 0.0,
        "previous_response_id": body.previous_response_id,
        "prompt_cache_key": ignored("prompt_cache_key", str),
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "safety_identifier": ignored("safety_identifier", str),
        "service_tier": "default",
        "temperature": 1.0 if body.temperature is None else body.temperature,
        "text": {"format": _echo_format(body.text.format, data)},
        "tool_choice": echo_tool_choice(body.tool_choice),
        "tools": echo_tools(body.tools),
        "top_logprobs": body.top_logprobs,
        "top_p": 1.0 if body.top_p is None else body.top_p,
        "truncation": "auto" if data.get("truncation") == "auto" else "disabled",
    }


def _echo_format(format: OutputFormat, data: Json) -> Json:
    if format.type != "json_schema":
        return {"type": format.type}
    return {
        "type": format.type,
        "name": format.name or "response",
        "description": format.description,
        "schema": format.json_schema,
        "strict": data["text"]["format"].get("strict") is True,
    }
