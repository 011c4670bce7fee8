"""Reply events become Responses events. The unstreamed reply is the response that the last of them would carry.

A call's item is closed only when the call is complete: Codex runs it as soon as it is.
"""

import time
from collections.abc import Awaitable, Callable

from engine_adapter import Json, dumps
from proxy.dialects.errors import openai_error
from proxy.dialects.flat_tools import FlatTools
from proxy.dialects.responses.output import (
    CallItem,
    CustomCallItem,
    Events,
    FunctionCallItem,
    Item,
    MessageItem,
    ReasoningItem,
)
from proxy.dialects.responses.scoring import ScoredText, Scorer
from proxy.dialects.server_fields import handed_over
from proxy.dialects.writer import Served, Writer, new_id
from proxy.errors import CONTEXT_LENGTH_EXCEEDED, ApiError, TurnFailure
from proxy.reply import Arguments, CallBegan, CallEnded, Content, Finished, Reasoning, ReplyEvent, Usage

Save = Callable[[Json], Awaitable[bool]]


class ResponsesWriter(Writer):
    def __init__(self, echo: Json, toolbox: FlatTools, save: Save | None, served: Served, scored: bool = False) -> None:
        self._toolbox, self._save, self._scorer = toolbox, save, Scorer() if scored else None
        self._output: list[Json] = []
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "in_progress",
            "model": served.model,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **echo,
        }
        self._sequence = -1
        self._finished: Finished | None = None
        self._item: Item | None = None
        self._open: type | None = None
        """The kind of event that adds to the open item."""
        self._pieces: list[str] = []
        self._prefix = b""

    def start(self) -> bytes:
        return self._event("response.created", {"response": self._response}) + self.keep_alive()

    def write(self, choice: int, events: list[ReplyEvent]) -> bytes:
        data = b""
        for event in self._scorer.scored(events) if self._scorer else events:
            if isinstance(event, (Content, Reasoning, Arguments)):
                if type(event) is not self._open:
                    data += self._add(type(event), MessageItem() if isinstance(event, Content) else ReasoningItem())
                self._pieces.append(event.text)
                if self._prefix:
                    self._sequence += 1
                    data += b'%b%b,"sequence_number":%d}\n\n' % (self._prefix, dumps(event.text), self._sequence)
            elif isinstance(event, ScoredText):
                data += self._scored_text(event)
            elif isinstance(event, CallBegan):
                origin = self._toolbox.origin(event.name)
                data += self._add(
                    Arguments, (CustomCallItem if origin.is_custom else FunctionCallItem)(event.id, origin)
                )
                data += self.write(choice, [Arguments(event.arguments)] if event.arguments else [])
            elif isinstance(event, CallEnded):
                data += self._close("completed")
            elif isinstance(event, Finished):
                self._finished = event
                data += self._close("incomplete" if event.reason == "length" else "completed")
        return data

    def keep_alive(self) -> bytes:
        return self._event("response.in_progress", {"response": self._response})

    async def end(self, error: ApiError | None) -> bytes:
        data = b""
        if error:
            # SDKs raise on the nested form, and their types ask for the flat one.
            nested = openai_error(error)
            flat = {"code": error.code or _failure_code(error), "message": error.message, "param": error.param}
            data = self._abandon() + self._event("error", flat | nested)
        response = await self._conclude(error)
        return data + self._event(f"response.{response['status']}", {"response": response})

    async def whole(self, choices: list[list[ReplyEvent]]) -> Json:
        self.write(0, choices[0])
        return await self._conclude(None)

    async def failed(self, choices: list[list[ReplyEvent]], failure: TurnFailure) -> Json:
        self.write(0, choices[0])
        self._abandon()
        return await self._conclude(failure)

    async def _conclude(self, error: ApiError | None) -> Json:
        """It is stored before the client hears of its end, so that the next turn finds it on any replica."""
        response = self._response | {"output": self._output}
        if error:
            failure = {"code": _failure_code(error), "type": error.code or "server_error", "message": error.message}
            response |= {"status": "failed", "error": failure}
        else:
            assert self._finished
            response |= {"usage": _usage(self._finished.usage), **handed_over(self._finished)}
            if self._finished.reason == "length":
                reason = "content_filter" if self._finished.cut_off_by == "content_filter" else "max_output_tokens"
                response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
            else:
                response |= {"status": "completed", "completed_at": int(time.time())}
        if self._save and not await self._save(response):
            response["store"] = False
        return response

    def _scored_text(self, event: ScoredText) -> bytes:
        data = b"" if self._open is Content else self._add(Content, MessageItem())
        item = self._item
        assert isinstance(item, MessageItem)
        self._pieces.append(event.text)
        item.logprobs += event.logprobs
        kind, fields = item.delta
        return data + self._events(item, [(kind, fields | {"delta": event.text, "logprobs": event.logprobs})])

    def _add(self, kind: type, item: Item) -> bytes:
        data = self._close("completed")
        self._open, self._item, self._pieces, self._prefix = kind, item, [], b""
        if item.delta:
            name, fields = item.delta
            head = dumps({"type": name, **self._place(item), **fields})[:-1]
            self._prefix = b'event: %b\ndata: %b,"delta":' % (name.encode(), head)
        added = {"output_index": len(self._output), "item": item.wire("", "in_progress")}
        return data + self._event("response.output_item.added", added) + self._events(item, item.opening())

    def _close(self, status: str) -> bytes:
        item, self._item, self._open = self._item, None, None
        if item is None:
            return b""
        text = "".join(self._pieces)
        done = {"output_index": len(self._output), "item": (wire := item.wire(text, status))}
        data = self._events(item, item.closing(text)) + self._event("response.output_item.done", done)
        self._output.append(wire)
        return data

    def _abandon(self) -> bytes:
        return b"" if isinstance(self._item, CallItem) else self._close("incomplete")

    def _place(self, item: Item) -> Json:
        return {"item_id": item.id, "output_index": len(self._output)}

    def _events(self, item: Item, events: Events) -> bytes:
        return b"".join(self._event(kind, self._place(item) | fields) for kind, fields in events)

    def _event(self, kind: str, fields: Json) -> bytes:
        self._sequence += 1
        data = dumps({"type": kind, **fields, "sequence_number": self._sequence})
        return b"event: %b\ndata: %b\n\n" % (kind.encode(), data)


def _failure_code(error: ApiError) -> str:
    """A response's error has few codes to choose from. Codex gives up on a bad prompt, and retries the rest."""
    if error.code == CONTEXT_LENGTH_EXCEEDED:
        return error.code
    return {429: "rate_limit_exceeded", 400: "invalid_prompt"}.get(error.status, "server_error")


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
