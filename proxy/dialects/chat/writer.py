"""Reply events become Chat chunks, or one completion.

A call's first delta has its index, id, type and whole name; later ones only add to its arguments. Absent fields are
left out, never null: clients join whatever a delta holds onto what they have.
"""

import time

from engine_adapter.contract import Json, Logprob
from proxy.dialects.errors import openai_error
from proxy.dialects.toolbox import Toolbox, custom_input
from proxy.dialects.writer import Served, Writer, new_id
from proxy.errors import ApiError
from proxy.json_text import dumps
from proxy.reply import Arguments, CallBegan, CallEnded, Content, Finished, Logprobs, Reasoning, ReplyEvent, Usage
from proxy.request import Request, ToolCall

_UNFINISHED = b',"finish_reason":null}]}\n\n'
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class ChatWriter(Writer):
    def __init__(self, request: Request, toolbox: Toolbox, include_usage: bool, served: Served) -> None:
        self._toolbox, self._include_usage, self._reasoning_key = toolbox, include_usage, served.reasoning_key
        self._wants_logprobs = request.sampling.logprobs is not None
        self._head = {
            "id": new_id("chatcmpl-"),
            "object": "chat.completion.chunk" if request.stream else "chat.completion",
            "created": int(time.time()),
            "model": served.model,
        }
        head = dumps(self._head)[:-1]
        self._prefixes = [b'data: %b,"choices":[{"index":%d,"delta":' % (head, index) for index in range(request.n)]
        self._text_keys: dict[type, bytes] = {Content: b'"content"', Reasoning: dumps(served.reasoning_key)}
        self._calls = [0] * request.n
        self._usages: dict[int, Usage] = {}

    def start(self) -> bytes:
        return b"".join(prefix + b'{"role":"assistant","content":""}' + _UNFINISHED for prefix in self._prefixes)

    def write(self, choice: int, events: list[ReplyEvent]) -> bytes:
        prefix = self._prefixes[choice]
        if len(events) == 1 and isinstance(event := events[0], (Content, Reasoning)):
            return b"%b{%b:%b}%b" % (prefix, self._text_keys[type(event)], dumps(event.text), _UNFINISHED)
        deltas = [dumps(delta) for event in events if (delta := self._delta(choice, event))]
        if tokens := _logprobs(events):
            deltas[-1:] = [b'%b,"logprobs":%b' % (deltas[-1] if deltas else b"{}", dumps({"content": tokens}))]
        chunks = [prefix + delta + _UNFINISHED for delta in deltas]
        if events and isinstance(last := events[-1], Finished):
            self._usages[choice] = last.usage
            chunks.append(b'%b{},"finish_reason":%b}]}\n\n' % (prefix, dumps(last.reason)))
        return b"".join(chunks)

    def keep_alive(self) -> bytes:
        running = (prefix for choice, prefix in enumerate(self._prefixes) if choice not in self._usages)
        return next(running, self._prefixes[0]) + b"{}" + _UNFINISHED

    async def end(self, error: ApiError | None) -> bytes:
        if error:
            return b"data: %b\n\n" % dumps(openai_error(error))
        if not self._include_usage:
            return b"data: [DONE]\n\n"
        return b"data: %b\n\ndata: [DONE]\n\n" % dumps(self._head | {"choices": [], "usage": self._usage()})

    async def whole(self, choices: list[list[ReplyEvent]]) -> Json:
        written = [self._choice(choice, events) for choice, events in enumerate(choices)]
        return self._head | {"choices": written, "usage": self._usage()}

    def _delta(self, choice: int, event: ReplyEvent) -> Json | None:
        match event:
            case Content(text):
                return {"content": text}
            case Reasoning(text):
                return {self._reasoning_key: text}
            case CallBegan(id, name, arguments):
                # The SDKs' chunk type has no custom calls, so those too are streamed as functions of `input`.
                self._calls[choice] += 1
                return {"tool_calls": [{"index": self._calls[choice] - 1} | _function_call(id, name, arguments)]}
            case Arguments(text):
                return {"tool_calls": [{"index": self._calls[choice] - 1, "function": {"arguments": text}}]}
        return None

    def _choice(self, choice: int, events: list[ReplyEvent]) -> Json:
        content = "".join([event.text for event in events if isinstance(event, Content)])
        reasoning = "".join([event.text for event in events if isinstance(event, Reasoning)])
        calls = [self._call(event.call) for event in events if isinstance(event, CallEnded)]
        message: Json = {"role": "assistant", "content": content or None}
        if reasoning:
            message[self._reasoning_key] = reasoning
        if calls:
            message["tool_calls"] = calls
        finished = events[-1]
        assert isinstance(finished, Finished)
        self._usages[choice] = finished.usage
        logprobs = {"content": _logprobs(events)} if self._wants_logprobs else None
        return {"index": choice, "message": message, "logprobs": logprobs, "finish_reason": finished.reason}

    def _call(self, call: ToolCall) -> Json:
        if self._toolbox.origin(call.name).is_custom:
            custom = {"name": call.name, "input": custom_input(call.arguments)}
            return {"id": call.id, "type": "custom", "custom": custom}
        return _function_call(call.id, call.name, call.arguments)

    def _usage(self) -> Json:
        first, usages = self._usages[0], self._usages.values()
        completion_tokens = sum(usage.completion_tokens for usage in usages)
        return {
            "prompt_tokens": first.prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": first.prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": first.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": sum(usage.reasoning_tokens for usage in usages)},
        }


def _function_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _logprobs(events: list[ReplyEvent]) -> list[Json]:
    return [_logprob(token) for event in events if isinstance(event, Logprobs) for token in event.tokens]


def _logprob(token: Logprob) -> Json:
    return _scored(token.token, token.logprob) | {"top_logprobs": [_scored(*rival) for rival in token.top]}


def _scored(token: str, logprob: float) -> Json:
    return {"token": token, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(token.encode(errors="replace"))}
