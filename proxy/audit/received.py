"""A reply of any dialect, as its client would put it together."""

from dataclasses import dataclass, field
from typing import Any

from engine_adapter import EngineError

_CUT_OFF_REASONS = ("length", "content_filter", "abort", "repetition")


@dataclass(slots=True)
class ReceivedCall:
    """A tool call, with its arguments in the pieces in which they arrived."""

    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)


@dataclass(slots=True)
class ReceivedChoice:
    """One choice of a reply."""

    text_pieces: list[str] = field(default_factory=list)
    reasoning_pieces: list[str] = field(default_factory=list)
    calls: dict[int, ReceivedCall] = field(default_factory=dict)
    """The key is the call's index in the stream."""
    finish: str | None = None
    """The finish reason, in Chat's words."""
    met_stop_string: bool = False
    has_other_output: bool = False
    """The choice holds a refusal, audio, or the work of a tool that the server runs itself."""

    @property
    def text(self) -> str:
        return "".join(self.text_pieces)

    @property
    def reasoning(self) -> str:
        return "".join(self.reasoning_pieces)

    @property
    def is_cut_off(self) -> bool:
        return self.finish in _CUT_OFF_REASONS

    def message(self) -> dict[str, Any]:
        """The choice in the shape that `parsers.collect` gives."""
        calls = [{"name": call.name, "arguments": call.arguments} for call in self.calls.values()]
        return {"content": self.text or None, "reasoning_content": self.reasoning or None, "tool_calls": calls}


@dataclass(slots=True)
class Reply:
    """A whole reply, or as much of it as has arrived."""

    choices: dict[int, ReceivedChoice] = field(default_factory=dict)
    error: EngineError | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    """Both counts are None unless the reply reports its usage."""

    def choice(self, index: int = 0) -> ReceivedChoice:
        if index not in self.choices:
            self.choices[index] = ReceivedChoice()
        return self.choices[index]

    @property
    def is_whole(self) -> bool:
        return bool(self.choices) and all(choice.finish for choice in self.choices.values())
