"""The fields of a Responses request. `reader.py` translates them, and `echo.py` repeats some in the response."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from engine_adapter import Json
from proxy.dialects.common_fields import (
    CommonFields,
    LogitBias,
    OutputFormat,
    ReasoningOptions,
    StopStrings,
    TokenCount,
    TokenCountOrZero,
    TopLogprobs,
)
from proxy.dialects.request_objects import RequestObject
from proxy.dialects.tool_shapes import OpenAiToolChoice


def _as_items(value: object) -> object:
    """A string is short for one user message."""
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class _ResponsesTextOptions(RequestObject):
    """`text`: the shape that the answer must have."""

    format: OutputFormat = OutputFormat()


class _ResponsesReasoningOptions(ReasoningOptions):
    """`reasoning`: the effort, and which turns' past reasoning the model is shown."""

    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class ResponsesBody(CommonFields):
    """The body of `POST /v1/responses` and of `POST /v1/responses/input_tokens`."""

    input: Annotated[list[Json], BeforeValidator(_as_items)] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[Json] = Field(default_factory=list)
    tool_choice: OpenAiToolChoice = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: TokenCount | None = None
    stop: StopStrings = Field(default_factory=list)
    logit_bias: LogitBias = Field(default_factory=dict)
    top_logprobs: TopLogprobs = 0
    reasoning: _ResponsesReasoningOptions = _ResponsesReasoningOptions()
    thinking_token_budget: TokenCountOrZero | None = None
    text: _ResponsesTextOptions = _ResponsesTextOptions()
    include: list[str] = Field(default_factory=list)
    metadata: dict[str, str] = Field(default_factory=dict)
    request_id: Annotated[str, Field(max_length=256)] = ""

    @property
    def logprobs(self) -> int | None:
        """The value for `Sampling.logprobs`. `top_logprobs` counts only if `include` asks for log-probabilities."""
        return self.top_logprobs if "message.output_text.logprobs" in self.include else None
