"""Reply events become Chat chunks, or one completion.

A call's first delta has its index, id, type and whole name; later ones only add to its arguments. Absent fields are
left out, never null, because clients append whatever a delta holds to what they have.
"""

import time
from collections.abc import Sequence
from functools import cached_property

from engine_adapter import Json, ReplyInfo, dumps, without, without_none
from proxy.dialects.error_bodies import openai_error
from proxy.dialects.flat_tools import FlatTools, custom_input
from proxy.dialects.writer import JobInfo, Writer, new_id, openai_logprob
from proxy.errors import ApiError
from proxy.reply import (
    Arguments,
    CallBegan,
    CallEnded,
    Content,
    Finished,
    Logprobs,
    Reasoning,
    ReplyEvent,
    TokenReport,
    Usage,
)
from proxy.request import Request, ToolCall

_TEXT_CHUNK_END = b',"finish_reason":null}]}\n\n'
_PROMPT_FIELDS = {"prompt_token_ids": "return_token_ids", "prompt_text": "return_prompt_text"}
"""The fields of a server's reply that describe the prompt, each with the request field that asks for it."""


class ChatWriter(Writer):
    """Writes one Chat reply, with all of its choices."""

    def __init__(self, request: Request, tools: FlatTools, include_usage: bool, job: JobInfo) -> None:
        self._request = request
        self._tools = tools
        self._include_usage = include_usage
        self._job = job
        self._created = int(time.time())
        self._text_keys: dict[type, bytes] = {Content: b'"content"'}
        """The encoded key of each type of text event. That of reasoning is added at its first delta."""
        self._call_counts = [0] * request.n
        self._final_usages: dict[int, Usage] = {}
        self._usages_so_far = [Usage(job.prompt_tokens)] * request.n
        self._has_sent_prompt_fields = False

    def start(self) -> bytes:
        chunks = (
            self._chunk(index, {"delta": {"role": "assistant", "content": ""}}) for index in range(self._request.n)
        )
        return b"".join(chunks)

    def write(self, choice: int, events: list[ReplyEvent]) -> bytes:
        # Nearly every token is a single piece of text, which takes this fast path.
        if len(events) == 1 and (key := self._text_keys.get(type(event := events[0]))):
            return b"%b{%b:%b}%b" % (self._text_chunk_starts[choice], key, dumps(event.text), _TEXT_CHUNK_END)  # type: ignore[union-attr]
        pieces: list[Json] = [{"delta": delta} for event in events if (delta := self._delta(choice, event))]
        logprobs = _logprobs_in(events)
        token_fields = without_none(
            logprobs={"content": logprobs} if logprobs else None, token_ids=_token_ids_in(events)
        )
        if token_fields:
            # The tokens' fields go with the last delta, or with an empty one.
            pieces.append((pieces.pop() if pieces else {"delta": {}}) | token_fields)
        self._usages_so_far[choice] = next(
            (e.usage for e in reversed(events) if isinstance(e, TokenReport)), self._usages_so_far[choice]
        )
        chunks = [self._chunk(choice, piece) for piece in pieces]
        if events and isinstance(last := events[-1], Finished):
            self._final_usages[choice] = self._usages_so_far[choice] = last.usage
            ending = last.reply_info.choice | {
                "delta": without_none(**last.reply_info.message),
                "finish_reason": _finish_reason(last),
            }
            chunks.append(self._chunk(choice, ending, self._server_fields(last.reply_info)))
        return b"".join(chunks)

    def keep_alive(self) -> bytes:
        unfinished = (choice for choice in range(self._request.n) if choice not in self._final_usages)
        return self._chunk(next(unfinished, 0), {"delta": {}})

    async def end(self, error: ApiError | None) -> bytes:
        if error:
            return b"data: %b\n\n" % dumps(openai_error(error))
        if not self._include_usage:
            return b"data: [DONE]\n\n"
        return b"data: %b\n\ndata: [DONE]\n\n" % dumps(self._with_usage([]))

    async def whole(self, choices: list[list[ReplyEvent]]) -> Json:
        written = [self._whole_choice(choice, events) for choice, events in enumerate(choices)]
        return self._with_usage(written)

    @cached_property
    def _common_fields(self) -> Json:
        """The fields of every chunk. They are made at the first write, when the server's id for the reply is known."""
        return {
            "id": self._job.reply_id or new_id("chatcmpl-"),
            "object": "chat.completion.chunk" if self._request.stream else "chat.completion",
            "created": self._created,
            "model": self._job.model,
        }

    @cached_property
    def _text_chunk_starts(self) -> list[bytes]:
        """For each choice, the bytes of a chunk up to its delta."""
        fields = dumps(self._common_fields)[:-1]  # without the closing brace
        return [b'data: %b,"choices":[{"index":%d,"delta":' % (fields, index) for index in range(self._request.n)]

    def _chunk(self, choice: int, piece: Json, server_fields: Json | None = None) -> bytes:
        choices = [{"index": choice, "finish_reason": None} | piece]
        chunk = self._common_fields | (server_fields or {}) | {"choices": choices}
        # A keep-alive may go out before the server has answered. Its headers show that it has.
        if not self._has_sent_prompt_fields and self._job.reply_info.headers:
            self._has_sent_prompt_fields = True
            chunk |= without_none(
                **{name: self._job.reply_info.reply.get(name) for name in self._requested_prompt_fields}
            )
        if self._request.reports_progress:
            chunk["usage"] = _usage_of([self._usages_so_far[choice]], {})
        return b"data: %b\n\n" % dumps(chunk)

    @property
    def _requested_prompt_fields(self) -> list[str]:
        """The prompt fields that the client asked for. The server may send more, since we ask for the ids ourselves."""
        return [name for name, switch in _PROMPT_FIELDS.items() if self._request.extra.get(switch)]

    def _server_fields(self, reply_info: ReplyInfo) -> Json:
        """The server's extra fields. A stream leaves out the prompt fields here, since `_chunk` sends them once."""
        kept = () if self._request.stream else self._requested_prompt_fields
        return without(reply_info.reply, *(name for name in _PROMPT_FIELDS if name not in kept))

    def _delta(self, choice: int, event: ReplyEvent) -> Json | None:
        match event:
            case Content(text):
                return {"content": text}
            case Reasoning(text):
                key = self._job.reasoning_key  # By now the server has shown which key it uses.
                self._text_keys[Reasoning] = dumps(key)
                return {key: text}
            case CallBegan(id, name, arguments):
                # The SDKs' chunk type has no custom calls, so those too are streamed as functions of `input`.
                self._call_counts[choice] += 1
                return {"tool_calls": [{"index": self._call_counts[choice] - 1} | _function_call(id, name, arguments)]}
            case Arguments(text):
                return {"tool_calls": [{"index": self._call_counts[choice] - 1, "function": {"arguments": text}}]}
        return None

    def _whole_choice(self, choice: int, events: list[ReplyEvent]) -> Json:
        content = "".join([event.text for event in events if isinstance(event, Content)])
        reasoning = "".join([event.text for event in events if isinstance(event, Reasoning)])
        calls = [self._whole_call(event.call) for event in events if isinstance(event, CallEnded)]
        finished = events[-1]
        assert isinstance(finished, Finished)
        message: Json = {"role": "assistant", "content": content or None, **finished.reply_info.message}
        if reasoning:
            message[self._job.reasoning_key] = reasoning
        if calls:
            message["tool_calls"] = calls
        self._final_usages[choice] = finished.usage
        tokens = _logprobs_in(events)
        logprobs = {"content": tokens} if tokens or self._request.sampling.logprobs is not None else None
        written = {"index": choice, "message": message, "logprobs": logprobs, "finish_reason": _finish_reason(finished)}
        return written | finished.reply_info.choice | without_none(token_ids=_token_ids_in(events))

    def _whole_call(self, call: ToolCall) -> Json:
        if self._tools.client_tool(call.name).is_custom:
            custom = {"name": call.name, "input": custom_input(call.arguments)}
            return {"id": call.id, "type": "custom", "custom": custom}
        return _function_call(call.id, call.name, call.arguments)

    def _with_usage(self, choices: list[Json]) -> Json:
        """A whole completion, or with no choices the last chunk of a stream."""
        reply_info = self._job.reply_info
        usage = _usage_of([self._final_usages[index] for index in sorted(self._final_usages)], reply_info.usage)
        return self._common_fields | self._server_fields(reply_info) | {"choices": choices, "usage": usage}


def _finish_reason(finished: Finished) -> str:
    return finished.cut_off_by or finished.reason


def _function_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _logprobs_in(events: list[ReplyEvent]) -> list[Json]:
    return [openai_logprob(token) for event in events if isinstance(event, Logprobs) for token in event.tokens]


def _token_ids_in(events: list[ReplyEvent]) -> list[int] | None:
    return [id for event in events if isinstance(event, TokenReport) for id in event.ids] or None


def _usage_of(choices: Sequence[Usage], server_usage: Json) -> Json:
    """Our counts replace the server's, since we know what the client got. The server's other counts are kept."""
    prompt = choices[0].prompt_tokens
    completion = sum(usage.completion_tokens for usage in choices)
    reasoning = {"reasoning_tokens": sum(usage.reasoning_tokens for usage in choices)}
    usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    details = {
        "prompt_tokens_details": {"cached_tokens": choices[0].cached_tokens},
        "completion_tokens_details": reasoning,
    }
    details = {name: (server_usage.get(name) or {}) | ours for name, ours in details.items()}
    return server_usage | usage | details | (reasoning if "reasoning_tokens" in server_usage else {})
