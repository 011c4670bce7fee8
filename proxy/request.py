"""The one request that every dialect translates into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from engine_adapter import Json, Sampling


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    enforced: Json | None = None
    """A schema that is always enforced in place of `parameters`, which the prompt still shows."""
    written: Json | None = field(default=None, compare=False)
    """A Chat tool as the client wrote it. Templates print its other keys too, and in its order."""


@dataclass(frozen=True, slots=True)
class ToolChoice:
    """Whether the model may or must call, and which tools."""

    mode: Literal["none", "auto", "required"] = "auto"
    names: frozenset[str] | None = None
    """The permitted tools: one for a named choice, several for `allowed_tools`, None for all."""
    parallel: bool = True


@dataclass(frozen=True, slots=True)
class ToolCall:
    """One call, in the history or in a reply."""

    id: str
    name: str
    arguments: str
    """JSON text. In history it may be empty or broken."""


@dataclass(frozen=True, slots=True)
class Message:
    """One message of the conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Json] = ""
    """Text, or Chat content parts when one of them is not text."""
    reasoning: str | None = None
    calls: Sequence[ToolCall] = ()
    call_id: str | None = None
    """The call that a tool message answers."""
    name: str | None = None
    parts: Sequence[str] = field(default=(), compare=False)
    """The Chat text parts that `content` was joined from. Each server joins them in its own way."""

    @property
    def size(self) -> int:
        return len(self.content) + len(self.reasoning or "") + sum(len(call.arguments) for call in self.calls)


@dataclass(frozen=True, slots=True)
class Request:
    """What a client asks for, whatever its dialect. Nothing after the dialect sees the wire body."""

    model: str | None
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    sampling: Sampling = field(default_factory=Sampling)
    n: int = 1
    stop: Sequence[str] = ()
    stream: bool = False
    reports_progress: bool = False
    """Every event of the stream is to carry the usage so far."""
    ends_with_whole_reply: bool = False
    """The stream's last event repeats the whole reply, as in Responses, so the reply stays in memory until then."""
    output_schema: Json | None = None
    """The answer must be JSON that fits this schema."""
    output_label: Mapping[str, str] = field(default_factory=dict)
    """The schema's `name` and `description`, where the client gave them."""
    prefill: bool = False
    """The last message is the assistant's, and the model goes on writing it."""
    thinking: bool | None = None
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    extra: Mapping[str, Any] = field(default_factory=dict)
    """The servers' own fields, under the names of their chat routes. The bundled engine refuses those that it lacks."""

    @property
    def values_in_calls(self) -> int:
        """An upper bound on the JSON values in past calls' arguments, which arrive as text and are parsed later."""
        return sum(call.arguments.count(sign) for message in self.messages for call in message.calls for sign in ",[{")
