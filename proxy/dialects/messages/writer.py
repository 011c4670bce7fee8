"""Reply events become Anthropic's content blocks, as a stream or as one message.

A `tool_use` block is stopped only when its call is complete: clients run it as soon as it stops.
"""

from dataclasses import replace

from engine_adapter import Json, dumps, verbatim
from proxy.dialects.errors import anthropic_error
from proxy.dialects.server_fields import handed_over
from proxy.dialects.writer import Served, Writer, new_id
from proxy.errors import ApiError
from proxy.reply import Arguments, CallBegan, CallEnded, Content, Finished, Reasoning, ReplyEvent, Usage

# Nothing is signed, but some clients do not send a thinking block back unless it has a signature.
_SIGNATURE = "dG9rZW5zaWV2ZQ=="
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS: dict[type, bytes] = {
    Content: b'"text_delta","text"',
    Reasoning: b'"thinking_delta","thinking"',
    Arguments: b'"input_json_delta","partial_json"',
}
_DELTA_PREFIX = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":{"type":%b:'


class MessagesWriter(Writer):
    def __init__(self, served: Served) -> None:
        self._prompt_tokens = served.prompt_tokens
        self._head: Json = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": served.model}
        self._index = -1
        self._open: type | None = None
        """The kind of event that adds to the open block."""
        self._prefix = b""

    def start(self) -> bytes:
        usage = _usage(Usage(prompt_tokens=self._prompt_tokens))
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return _event("message_start", message=message)

    def write(self, choice: int, events: list[ReplyEvent]) -> bytes:
        data = b""
        for event in events:
            if isinstance(event, (Content, Reasoning, Arguments)):
                if type(event) is not self._open:
                    data += self._start_block(type(event), _block(type(event)("")))
                data += b"%b%b}}\n\n" % (self._prefix, dumps(event.text))
            elif isinstance(event, CallBegan):
                data += self._start_block(Arguments, _tool_use(event.id, event.name, "{}"))
                data += self.write(choice, [Arguments(event.arguments)] if event.arguments else [])
            elif isinstance(event, CallEnded):
                data += self._stop_block()
            elif isinstance(event, Finished):
                data += self._stop_block() + _event("message_delta", delta=_ending(event), usage=_usage(event.usage))
        return data

    def keep_alive(self) -> bytes:
        return _event("ping")

    async def end(self, error: ApiError | None) -> bytes:
        return _event("error", error=anthropic_error(error)["error"]) if error else _event("message_stop")

    async def whole(self, choices: list[list[ReplyEvent]]) -> Json:
        *events, finished = choices[0]
        assert isinstance(finished, Finished)
        content = [block for event in events if (block := _block(event))]
        return self._head | {
            "content": content,
            **_ending(finished),
            "usage": _usage(finished.usage),
            **handed_over(finished),
        }

    def _start_block(self, kind: type, block: Json) -> bytes:
        stop = self._stop_block()
        self._index += 1
        self._open, self._prefix = kind, _DELTA_PREFIX % (self._index, _DELTAS[kind])
        return stop + _event("content_block_start", index=self._index, content_block=block)

    def _stop_block(self) -> bytes:
        kind, self._open = self._open, None
        if kind is None:
            return b""
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        signed = _event("content_block_delta", index=self._index, delta=signature) if kind is Reasoning else b""
        return signed + _event("content_block_stop", index=self._index)


class WarmingWriter(MessagesWriter):
    """For `max_tokens: 0`. The reply is empty, whatever the model wrote."""

    def write(self, choice: int, events: list[ReplyEvent]) -> bytes:
        return super().write(choice, _without_output(events))

    async def whole(self, choices: list[list[ReplyEvent]]) -> Json:
        return await super().whole([_without_output(choices[0])])


def _without_output(events: list[ReplyEvent]) -> list[ReplyEvent]:
    usages = (event.usage for event in events if isinstance(event, Finished))
    return [Finished("length", replace(usage, completion_tokens=0, reasoning_tokens=0)) for usage in usages]


def _event(kind: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), dumps({"type": kind, **fields}))


def _block(event: ReplyEvent) -> Json:
    match event:
        case Content(text):
            return {"type": "text", "text": text}
        case Reasoning(text):
            return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
        case CallEnded(call):
            return _tool_use(call.id, call.name, call.arguments)
    return {}


def _tool_use(call_id: str, name: str, arguments: str) -> Json:
    return {"type": "tool_use", "id": call_id, "name": name, "input": verbatim(arguments)}


def _ending(finished: Finished) -> Json:
    if finished.reason == "stop" and finished.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": finished.stop_string}
    reason = "refusal" if finished.cut_off_by == "content_filter" else _STOP_REASONS[finished.reason]
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(usage: Usage) -> Json:
    """Anthropic counts cached tokens beside `input_tokens`, not within it."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
