"""The fields of a Messages request. `reader.py` translates them.

A field that we do not know is ignored, not refused, since Claude Code adds some every month.
"""

from typing import Annotated, Literal

from pydantic import Field

from engine_adapter import Json
from proxy.dialects.common_fields import (
    CommonFields,
    OutputFormat,
    ReasoningOptions,
    StopStrings,
    ThinkingOptions,
    TokenCountOrZero,
)
from proxy.dialects.parts import Parts
from proxy.dialects.request_objects import Name, RequestObject


class MessagesToolChoice(RequestObject):
    """`tool_choice`. `any` requires a call, and `tool` requires one to the tool that `name` names."""

    type: Literal["none", "auto", "any", "tool"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool = False


class _MessagesOutputConfig(ReasoningOptions):
    """`output_config`: the reasoning effort, and the shape that the answer must have."""

    format: OutputFormat | None = None


class MessagesBody(CommonFields):
    """The body of `POST /v1/messages` and of `POST /v1/messages/count_tokens`."""

    messages: Annotated[list[Json], Field(min_length=1)]
    system: Parts = Field(default_factory=list)
    max_tokens: TokenCountOrZero | None = None
    stop_sequences: StopStrings = Field(default_factory=list)
    tools: list[Json] = Field(default_factory=list)
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    thinking: ThinkingOptions = ThinkingOptions()
    output_config: _MessagesOutputConfig = _MessagesOutputConfig()
    output_format: OutputFormat = OutputFormat()
