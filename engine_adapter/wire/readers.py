"""Readers turn a server's events into steps. A stream has ended well only if its reader has seen a finish reason.

The readers here are for OpenAI's shapes. On an event of an unexpected shape a reader may raise an ordinary exception,
such as `KeyError`, which the transport reports as an unreadable event.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, Literal

import orjson

from engine_adapter.contract import CallPiece, End, Logprob, ReplyInfo, Step
from engine_adapter.errors import upstream_error
from engine_adapter.json_text import Json, dumps_for_server, loads, loads_exactly
from engine_adapter.wire.error_replies import error_from_json

_EndReason = Literal["stop", "length"]

_REASONS: dict[str, _EndReason] = {
    **dict.fromkeys(("stop", "eos", "eos_token", "word", "stop_sequence", "tool_calls", "function_call"), "stop"),
    **dict.fromkeys(("length", "limit", "model_length", "repetition", "content_filter"), "length"),
}
"""Every finish reason that means a usable reply. Any other, such as `abort`, is an error."""
_PROMPT_IDS = b'"prompt_token_ids":['
_OTHER_CUT_OFFS = ("repetition", "content_filter")
_REASONING_KEYS = ("reasoning_content", "reasoning")

# The fields that we write ourselves. Any other is the server's own, and is passed on.
_REPLY_FIELDS = frozenset({"id", "object", "created", "model", "choices", "usage", "error", "obfuscation"})
_CHOICE_FIELDS = frozenset({"index", "text", "delta", "message", "logprobs", "finish_reason", "token_ids"})
_MESSAGE_FIELDS = frozenset({"role", "content", "tool_calls", "function_call", *_REASONING_KEYS})


class EventReader(ABC):
    """Reads the events of one reply, and remembers how it ended."""

    __slots__ = ("cut_off_by", "done", "reason", "reply_info", "stopped_at", "top", "usage")

    def __init__(self, top: int | None = 0, reply_info: ReplyInfo | None = None) -> None:
        self.top = top
        """How many of the likeliest tokens to keep, or None for all. Servers may send more than were asked for."""
        self.reply_info = reply_info or ReplyInfo()
        self.reason: _EndReason | None = None
        self.stopped_at: str | int | None = None
        self.cut_off_by: str | None = None
        self.usage: tuple[int | None, int | None, int | None] = (None, None, None)
        """Prompt, completion and cached tokens."""
        self.done = False
        """No more events will come."""

    @abstractmethod
    def read(self, payload: bytes) -> Step | None:
        """The step in one event, or None if the event holds no output."""

    def finish(self, reason: str) -> None:
        """Record the server's finish reason."""
        if reason not in _REASONS:
            raise upstream_error(f"The upstream gave up on the generation (finish reason {reason!r}).")
        self.reason = _REASONS[reason]
        self.cut_off_by = reason if reason in _OTHER_CUT_OFFS else None

    def end(self) -> End:
        if self.reason is None:
            raise upstream_error("The upstream's stream ended with no finish reason, so the reply is incomplete.")
        prompt, completion, cached = (count if isinstance(count, int) else None for count in self.usage)
        return End(self.reason, prompt, completion, cached, self.stopped_at, self.cut_off_by)

    def logprobs(self, entries: list[Json] | None) -> list[Logprob]:
        """Read logprobs in the shape of OpenAI Chat, which llama.cpp and Ollama use too."""
        return [_logprob(entry, (entry.get("top_logprobs") or [])[: self.top]) for entry in entries or ()]


class _ChoiceReader(EventReader):
    """The part that OpenAI's two stream shapes share."""

    __slots__ = ("_is_first",)

    def __init__(self, top: int | None = 0, reply_info: ReplyInfo | None = None) -> None:
        super().__init__(top, reply_info)
        self._is_first = True

    def choice(self, payload: bytes) -> Any:
        """Read an event's errors, usage and finish reason, and return its choice if it has one."""
        if payload == b"[DONE]":
            self.done = True
            return None
        event = loads(payload)
        if event.get("error") or event.get("object") == "error":
            raise error_from_json(event)
        if usage := event.get("usage"):
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            self.usage = (usage.get("prompt_tokens"), usage.get("completion_tokens"), cached)
        choice = event["choices"][0] if event.get("choices") else None
        if choice and (reason := choice.get("finish_reason")):
            self.finish(reason)
            self.stopped_at = choice.get("stop_reason") or choice.get("matched_stop")
        # Servers put their extra fields in the first event or in the last ones.
        if self._is_first or self.reason:
            self._keep_extra_fields(event, choice or {})
        return choice

    def _keep_extra_fields(self, event: Json, choice: Json) -> None:
        self._is_first = False
        reply_info = self.reply_info
        reply_info.id = reply_info.id or text_of(event.get("id")) or None
        _keep_fields(reply_info.reply, event, _REPLY_FIELDS)
        _keep_fields(reply_info.choice, choice, _CHOICE_FIELDS)
        if self.reason:  # A delta before the end has only a piece of such a field.
            _keep_fields(reply_info.message, choice.get("delta") or choice.get("message") or {}, _MESSAGE_FIELDS)
        _keep_fields(reply_info.usage, event.get("usage") or {})


class CompletionReader(_ChoiceReader):
    """Reads the events of `/v1/completions`."""

    __slots__ = ()

    def read(self, payload: bytes) -> Step | None:
        if self._is_first and (start := payload.find(_PROMPT_IDS)) >= 0:
            # Cut out the prompt's ids unparsed: we sent them, and there can be a million. The match cannot be inside
            # a string, where its quotes would be escaped.
            payload = payload[: start + len(_PROMPT_IDS)] + payload[payload.index(b"]", start) :]
        # This runs for every token, so an event that holds nothing but tokens is read here, with no further call.
        try:
            event = orjson.loads(payload)
            choice = event["choices"][0]
            text, ids = choice["text"], choice.get("token_ids") or ()
            more = choice.get("finish_reason") or choice.get("logprobs") or event.get("usage") or "error" in event
            if text and not more and type(text) is str and (not ids or type(ids[0]) is int):
                if self._is_first:
                    self._keep_extra_fields(event, choice)
                return Step(text, ids)
        except (ValueError, LookupError, TypeError):
            pass
        return self._read_fully(payload)

    def _keep_extra_fields(self, event: Json, choice: Json) -> None:
        if text_of(event.get("id")).startswith("cmpl-"):
            event["id"] = f"chat{event['id']}"  # The id that the chat route would have given.
        choice.pop("prompt_token_ids", None)
        super()._keep_extra_fields(event, choice)

    def _read_fully(self, payload: bytes) -> Step | None:
        choice = self.choice(payload)
        if choice is None:
            return None
        step = Step(text_of(choice.get("text")), ids_of(choice.get("token_ids")))
        if logprobs := choice.get("logprobs"):
            step.logprobs = self.logprobs(logprobs["content"]) if "content" in logprobs else self._columns(logprobs)
        return step if step.text or step.ids or step.logprobs else None

    def _columns(self, logprobs: Json) -> list[Logprob]:
        """Read logprobs in the older shape of OpenAI Completions, which has a list for each attribute."""
        tokens = logprobs["tokens"]
        tops = logprobs.get("top_logprobs") or [None] * len(tokens)
        return [
            Logprob(token, logprob, sorted((top or {}).items(), key=lambda other: -other[1])[: self.top])
            for token, logprob, top in zip(tokens, logprobs["token_logprobs"], tops, strict=True)
        ]


class ChatReader(_ChoiceReader):
    """Reads the events of `/v1/chat/completions`, or its unstreamed reply."""

    __slots__ = ("_parser_is_on", "_trimmed")

    def __init__(
        self,
        top: int | None = 0,
        reply_info: ReplyInfo | None = None,
        parser_is_on: bool = True,
        trimmed: Collection[str] = (),
    ) -> None:
        """`trimmed` are the stop strings that the server takes out of the text. This reader puts them back."""
        super().__init__(top, reply_info)
        self._parser_is_on, self._trimmed = parser_is_on, trimmed

    def read(self, payload: bytes) -> Step | None:
        choice = self.choice(payload)
        if choice is None:
            return None
        key = "delta" if "delta" in choice else "message"
        delta = choice.get(key) or {}
        step = Step(text_of(delta.get("content")), ids_of(choice.get("token_ids")))
        step.reasoning = text_of(delta.get("reasoning_content") or delta.get("reasoning"))
        if step.reasoning and not self.reply_info.reasoning_keys:
            self.reply_info.reasoning_keys = [key for key in _REASONING_KEYS if delta.get(key)]
        if self.stopped_at in self._trimmed and choice.get("finish_reason"):
            step.text += str(self.stopped_at)
        if delta.get("tool_calls"):
            # Parse again, to keep large integers in the arguments exact.
            step.calls = call_pieces(loads_exactly(payload.decode(errors="replace"))["choices"][0][key]["tool_calls"])
        if logprobs := choice.get("logprobs"):
            step.logprobs = self.logprobs(logprobs.get("content"))
        # A few of SGLang's parsers cannot be switched off.
        step.parsed = self._parser_is_on or bool(step.reasoning or step.calls)
        return step if step.text or step.ids or step.reasoning or step.calls or step.logprobs else None


def _keep_fields(kept: Json, fields: Json, skipped: Collection[str] = ()) -> None:
    """Copy `fields` into `kept`, except those named in `skipped`. A null does not replace a value."""
    for name, value in fields.items():
        if name not in skipped and (value is not None or name not in kept):
            kept[name] = value


def _logprob(entry: Json, top: list[Json]) -> Logprob:
    scores = [(other["token"], other["logprob"]) for other in top]
    token = entry["token"] if "token" in entry else f"token_id:{entry['id']}"  # mlx-lm may give only the id
    return Logprob(token, entry["logprob"], scores, [each.get("bytes") for each in (entry, *top)])


def ids_of(values: list[Any] | None) -> list[int]:
    return [*map(operator.index, values or ())]


def text_of(value: object) -> str:
    """A field that must be a string or null, as a string."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    raise TypeError("text is not a string")


def call_pieces(calls: list[Json]) -> list[CallPiece]:
    """Read `tool_calls`. Some servers send the arguments as an object instead of text."""
    pieces = []
    for call in calls:
        function = call.get("function") or {}
        arguments = function.get("arguments")
        text = dumps_for_server(arguments).decode() if isinstance(arguments, dict | list) else text_of(arguments)
        index = None if call.get("index") is None else int(call["index"])
        pieces.append(CallPiece(index, text_of(call.get("id")) or None, text_of(function.get("name")) or None, text))
    return pieces
