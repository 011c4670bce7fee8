"""Reply events become Anthropic's content blocks, as a stream or as one message.

A `tool_use` block is stopped only when its call is complete, because clients run it as soon as it stops.
"""

from dataclasses import replace

from engine_adapter import Json, dumps, verbatim_json
from proxy.dialects.error_bodies import anthropic_error
from proxy.dialects.server_fields import handover_fields
from proxy.dialects.writer import JobInfo, Writer, new_id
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
    """Writes one Messages reply. One content block is open at a time."""

    def __init__(self, job: JobInfo) -> None:
        self._prompt_tokens = job.prompt_tokens
        self._common_fields: Json = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": job.model}
        self._block_index = -1
        self._open_type: type | None = None
        """The type of event that adds to the open block, or None if no block is open."""
        self._delta_prefix = b""
        """The bytes of a delta to the open block, up to its text."""

    def start(self) -> bytes:
        usage = _usage(Usage(prompt_tokens=self._prompt_tokens))
        message: Json = self._common_fields | {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }
        return _event("message_start", message=message)

    def write(self, choice: int, events: list[ReplyEvent]) -> bytes:
        data = b""
        for event in events:
            if isinstance(event, (Content, Reasoning, Arguments)):
                if type(event) is not self._open_type:
                    empty_block = _block(type(event)(""))
                    data += self._start_block(type(event), empty_block)
                data += b"%b%b}}\n\n" % (self._delta_prefix, dumps(event.text))
            elif isinstance(event, CallBegan):
                data += self._start_block(Arguments, _tool_use(event.id, event.name, "{}"))
                data += self.write(choice, [Arguments(event.arguments)] if event.arguments else [])
            elif isinstance(event, CallEnded):
                data += self._stop_block()
            elif isinstance(event, Finished):
                data += self._stop_block() + _event(
                    "message_delta", delta=_stop_fields(event), usage=_usage(event.usage)
                )
        return data

    def keep_alive(self) -> bytes:
        return _event("ping")

    async def end(self, error: ApiError | None) -> bytes:
        return _event("error", error=anthropic_error(error)["error"]) if error else _event("message_stop")

    async def whole(self, choices: list[list[ReplyEvent]]) -> Json:
        *events, finished = choices[0]
        assert isinstance(finished, Finished)
        content = [block for event in events if (block := _block(event))]
        return self._common_fields | {
            "content": content,
            **_stop_fields(finished),
            "usage": _usage(finished.usage),
            **handover_fields(finished),
        }

    def _start_block(self, kind: type, block: Json) -> bytes:
        stop = self._stop_block()
        self._block_index += 1
        self._open_type = kind
        self._delta_prefix = _DELTA_PREFIX % (self._block_index, _DELTAS[kind])
        return stop + _event("content_block_start", index=self._block_index, content_block=block)

    def _stop_block(self) -> bytes:
        kind, self._open_type = self._open_type, None
        if kind is None:
            return b""
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        signed = _event("content_block_delta", index=self._block_index, delta=signature) if kind is Reasoning else b""
        return signed + _event("content_block_stop", index=self._block_index)


class EmptyMessageWriter(MessagesWriter):
    """Writes the reply to `max_tokens: 0`, which is empty whatever the model wrote."""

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
    """The content block for an event. It is empty for an event that has none."""
    match event:
        case Content(text):
            return {"type": "text", "text": text}
        case Reasoning(text):
            return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
        case CallEnded(call):
            return _tool_use(call.id, call.name, call.arguments)
    return {}


def _tool_use(call_id: str, name: str, arguments: str) -> Json:
    return {"type": "tool_use", "id": call_id, "name": name, "input": verbatim_json(arguments)}


def _stop_fields(finished: Finished) -> Json:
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
