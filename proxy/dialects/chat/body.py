"""The fields of a Chat Completions request. `reader.py` translates them."""

from typing import Annotated, Literal

from pydantic import AliasChoices, Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator
from pydantic_core import PydanticCustomError

from engine_adapter import Json
from proxy.dialects.common_fields import (
    CommonFields,
    LogitBias,
    ReasoningOptions,
    StopStrings,
    ThinkingOptions,
    TokenCount,
    TokenCountOrZero,
)
from proxy.dialects.request_objects import Integer, Name, RequestObject
from proxy.dialects.tool_shapes import OpenAiToolChoice

_CountOrUnlimited = Annotated[Integer, Field(ge=-1)]
"""Some servers take -1 for no limit."""


def _name_or_number(effort: object, validate: ValidatorFunctionWrapHandler) -> object:
    """For a union, pydantic would add the name of a member's type to the path of the field."""
    try:
        return validate(effort)
    except ValidationError:
        raise PydanticCustomError("effort", "Input should be a name, such as 'low', or a number") from None


class _ChatStreamOptions(RequestObject):
    """`stream_options`: whether a stream reports its usage at the end, and also in every chunk."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


class _ChatReasoningOptions(ReasoningOptions):
    """`reasoning`, in OpenRouter's form, which gateways pass on."""

    enabled: bool | None = None
    max_tokens: TokenCountOrZero | None = None


class _ChatThinkingOptions(ThinkingOptions):
    """`thinking`, in Anthropic's form, which clients of DeepSeek and GLM send on Chat."""

    effort: Name | None = None


class ChatResponseFormat(RequestObject):
    """`response_format`: the shape that the answer must have."""

    type: Literal["text", "json_object", "json_schema", "structural_tag"] = "text"
    json_schema: Json | None = None
    flat_schema: Json | None = Field(default=None, alias="schema")
    """llama.cpp and SGLang also take the schema here, outside `json_schema`."""


class ChatBody(CommonFields):
    """The body of `POST /v1/chat/completions`. The aliases are llama.cpp's names."""

    messages: Annotated[list[Json], Field(min_length=1)]
    tools: list[Json] = Field(default_factory=list)
    tool_choice: OpenAiToolChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ChatResponseFormat = ChatResponseFormat()
    max_completion_tokens: TokenCount | None = None
    max_tokens: _CountOrUnlimited | None = Field(default=None, validation_alias=AliasChoices("max_tokens", "n_predict"))
    n: Annotated[Integer, Field(ge=1)] = Field(default=1, validation_alias=AliasChoices("n", "n_cmpl"))
    stop: StopStrings = Field(default_factory=list)
    logit_bias: LogitBias = Field(default_factory=dict)
    logprobs: bool = False
    top_logprobs: _CountOrUnlimited = 0
    stream_options: _ChatStreamOptions = _ChatStreamOptions()
    reasoning_effort: Annotated[Name | float, WrapValidator(_name_or_number)] | None = None
    reasoning: _ChatReasoningOptions = _ChatReasoningOptions()
    thinking: _ChatThinkingOptions = _ChatThinkingOptions()
    enable_thinking: bool | None = None
    thinking_token_budget: _CountOrUnlimited | None = None
    documents: list[Json] | None = None
