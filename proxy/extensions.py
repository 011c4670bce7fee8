"""Servers' extensions to the Chat API that we must act on ourselves, since we read the tokens and write the reply."""

from typing import Annotated, Any

from pydantic import ConfigDict, Field

from engine_adapter import Fields, Json, without
from proxy.dialects.request_objects import Integer, RequestObject

_INLINING = ("separate_reasoning", "reasoning_format")


class Extensions(RequestObject):
    """The fields of `Request.extra` that we act on. Most also go to the server. As on servers, `1` may mean true."""

    model_config = ConfigDict(strict=False)

    stop_token_ids: list[Annotated[Integer, Field(ge=0)]] = Field(default_factory=list)
    ignore_eos: bool = False
    min_tokens: Annotated[Integer, Field(ge=0)] = 0
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    include_reasoning: bool = True
    stream_reasoning: bool = True
    separate_reasoning: bool = True
    reasoning_format: str | None = None
    return_token_ids: bool = False
    use_beam_search: bool = False
    request_id: Any = None
    rid: Any = None

    @property
    def keeps_stop(self) -> bool:
        """The stop string or token stays in the text."""
        return self.include_stop_str_in_output or self.no_stop_trim

    @property
    def inlines_reasoning(self) -> bool:
        """Reasoning stays in the content, between its tags."""
        return not self.separate_reasoning or self.reasoning_format in ("none", "raw")

    def for_the_server(self, extra: Fields) -> Json:
        """Leave out the fields that would hide or inline reasoning. We need it apart, and apply them ourselves."""
        return without(extra, "include_reasoning", *(_INLINING if self.inlines_reasoning else ()))
