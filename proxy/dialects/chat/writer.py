"""Reply events become Chat chunks, or one completion.

A call's first delta has its index, id, type and whole name; later ones only add to its arguments. Absent fields are
left out, never null: clients join whatever a delta holds onto what they have.
"""

import time
from functools import cached_property

from engine_adapter import Json, ReplyInfo, dumps, present, without
from proxy.dialects.chat.tokens import logprobs_in, token_ids_in, usage_of
from proxy.dialects.errors import openai_error
from proxy.dialects.flat_tools import FlatTools, custom_input
from proxy.dialects.writer import Served, Writer, new_id
from proxy.errors import ApiError
from proxy.reply import Arguments, CallBegan, CallEnded, Content, Finished, Reasoning, ReplyEvent, TokenReport, Usage
from proxy.request import Request, ToolCall

_UNFINISHED = b',"finish_reason":null}]}\n\n'
_ABOUT_THE_PROMPT = {"prompt_token_ids": "return_token_ids", "prompt_text": "return_prompt_text"}
"""Fields of a reply, and those of a request that ask for them."""


class ChatWriter(Writer):
    def __init__(self, request: Request, toolbox: FlatTools, include_usage: bool, served: Served) -> None:
        self._request, self._toolbox, self._include_usage, self._served = request, toolbox, include_usage, served
        self._created = int(time.time())
        self._text_keys: dict[type, bytes] = {Content: b'"content"'}
        self._calls = [0] * request.n
        self._usages: dict[int, Usage] = {}
        self._running = [Usage(served.prompt_tokens)] * request.n
        self._has_sent_prompt = False

    def start(self) -> bytes:
        chunks = (
            self._chunk(index, {"delta": {"role": "assistant", "content": ""}}) for index in range(self._request.n)
        )
        return b"".join(chunks)

    def write(self, choice: int, events: list[ReplyEvent]) -> bytes:
        if len(events) == 1 and (key := self._text_keys.get(type(event := events[0]))):
            return b"%b{%b:%b}%b" % (self._prefixes[choice], key, dumps(event.text), _UNFINISHED)  # type: ignore[union-attr]
        pieces: list[Json] = [{"delta": delta} for event in events if (delta := self._delta(choice, event))]
        logprobs = logprobs_in(events)
        if about := present(logprobs={"content": logprobs} if logprobs else None, token_ids=token_ids_in(events)):
            pieces[-1:] = [(pieces[-1] if pieces else {"delta": {}}) | about]
        self._running[choice] = next(
            (e.usage for e in reversed(events) if isinstance(e, TokenReport)), self._running[choice]
        )
        chunks = [self._chunk(choice, piece) for piece in pieces]
        if events and isinstance(last := events[-1], Finished):
            self._usages[choice] = self._running[choice] = last.usage
            ending = last.reply_info.choice | {
                "delta": present(**last.reply_info.message),
                "finish_reason": _reason(last),
            }
            chunks.append(self._chunk(choice, ending, self._own_fields(last.reply_info)))
        return b"".join(chunks)

    def keep_alive(self) -> bytes:
        running = (choice for choice in range(self._request.n) if choice not in self._usages)
        return self._chunk(next(running, 0), {"delta": {}})

    async def end(self, error: ApiError | None) -> bytes:
        if error:
            return b"data: %b\n\n" % dumps(openai_error(error))
        if not self._include_usage:
            return b"data: [DONE]\n\n"
        last = self._head | self._own_fields(self._served.reply_info) | {"choices": [], "usage": self._total_usage()}
        return b"data: %b\n\ndata: [DONE]\n\n" % dumps(last)

    async def whole(self, choices: list[list[ReplyEvent]]) -> Json:
        written = [self._choice(choice, events) for choice, events in enumerate(choices)]
        return (
            self._head | self._own_fields(self._served.reply_info) | {"choices": written, "usage": self._total_usage()}
        )

    @cached_property
    def _head(self) -> Json:
        """Made at the first write, when the server has said what it calls the reply."""
        return {
            "id": self._served.reply_id or new_id("chatcmpl-"),
            "object": "chat.completion.chunk" if self._request.stream else "chat.completion",
            "created": self._created,
            "model": self._served.model,
        }

    @cached_property
    def _prefixes(self) -> list[bytes]:
        head = dumps(self._head)[:-1]
        return [b'data: %b,"choices":[{"index":%d,"delta":' % (head, index) for index in range(self._request.n)]

    def _chunk(self, choice: int, piece: Json, own_fields: Json | None = None) -> bytes:
        chunk = self._head | (own_fields or {}) | {"choices": [{"index": choice, "finish_reason": None} | piece]}
        if not self._has_sent_prompt and self._served.reply_info.headers:
            self._has_sent_prompt = True
            chunk |= present(**{name: self._served.reply_info.reply.get(name) for name in self._about_the_prompt})
        if self._request.reports_progress:
            chunk["usage"] = usage_of([self._running[choice]], {})
        return b"data: %b\n\n" % dumps(chunk)

    @property
    def _about_the_prompt(self) -> list[str]:
        """Those that were asked for. We also ask for the ids for our own use."""
        return [name for name, switch in _ABOUT_THE_PROMPT.items() if self._request.extra.get(switch)]

    def _own_fields(self, reply_info: ReplyInfo) -> Json:
        """The server's. A stream has those about the prompt in its first chunk alone."""
        kept = () if self._request.stream else self._about_the_prompt
        return without(reply_info.reply, *(name for name in _ABOUT_THE_PROMPT if name not in kept))

    def _delta(self, choice: int, event: ReplyEvent) -> Json | None:
        match event:
            case Content(text):
                return {"content": text}
            case Reasoning(text):
                key = self._served.reasoning_key  # By now the server has shown which it uses.
                self._text_keys[Reasoning] = dumps(key)
                return {key: text}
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
        finished = events[-1]
        assert isinstance(finished, Finished)
        message: Json = {"role": "assistant", "content": content or None, **finished.reply_info.message}
        if reasoning:
            message[self._served.reasoning_key] = reasoning
        if calls:
            message["tool_calls"] = calls
        self._usages[choice] = finished.usage
        scored = logprobs_in(events)
        logprobs = {"content": scored} if scored or self._request.sampling.logprobs is not None else None
        written = {"index": choice, "message": message, "logprobs": logprobs, "finish_reason": _reason(finished)}
        return written | finished.reply_info.choice | present(token_ids=token_ids_in(events))

    def _call(self, call: ToolCall) -> Json:
        if self._toolbox.origin(call.name).is_custom:
            custom = {"name": call.name, "input": custom_input(call.arguments)}
            return {"id": call.id, "type": "custom", "custom": custom}
        return _function_call(call.id, call.name, call.arguments)

    def _total_usage(self) -> Json:
        return usage_of([self._usages[index] for index in sorted(self._usages)], self._served.reply_info.usage)


def _reason(finished: Finished) -> str:
    return finished.cut_off_by or finished.reason


def _function_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
