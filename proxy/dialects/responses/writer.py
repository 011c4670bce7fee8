"""Reply events become Responses events. The unstreamed reply is the response that the last of them would carry.

A call's item is closed only when the call is complete, because Codex runs the call as soon as its item closes.
"""

import time
from collections.abc import Awaitable, Callable

from engine_adapter import Json, dumps
from proxy.dialects.error_bodies import openai_error
from proxy.dialects.flat_tools import FlatTools
from proxy.dialects.responses.output_items import (
    CallItem,
    CustomCallItem,
    FunctionCallItem,
    ItemEvents,
    MessageItem,
    OutputItem,
    ReasoningItem,
)
from proxy.dialects.responses.text_logprobs import LogprobMatcher, TextWithLogprobs
from proxy.dialects.server_fields import handover_fields
from proxy.dialects.writer import JobInfo, Writer, new_id
from proxy.errors import CONTEXT_LENGTH_EXCEEDED, ApiError, TurnFailure
from proxy.reply import Arguments, CallBegan, CallEnded, Content, Finished, Reasoning, ReplyEvent, Usage

_DELTA_EVENT = b'%b%b,"sequence_number":%d}\n\n'

SaveResponse = Callable[[Json], Awaitable[bool]]
"""Stores a finished response, and says whether it was kept."""


class ResponsesWriter(Writer):
    """Writes one response, and stores it if `save` is given. One output item is open at a time."""

    def __init__(
        self, echo: Json, tools: FlatTools, save: SaveResponse | None, job: JobInfo, with_logprobs: bool = False
    ) -> None:
        self._tools = tools
        self._save = save
        self._logprob_matcher = LogprobMatcher() if with_logprobs else None
        self._output: list[Json] = []
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "in_progress",
            "model": job.model,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **echo,
        }
        self._sequence_number = -1
        self._finished: Finished | None = None
        self._item: OutputItem | None = None
        self._open_type: type | None = None
        """The type of event that adds to the open item, or None if no item is open."""
        self._pieces: list[str] = []
        self._delta_prefix = b""
        """The bytes of a delta to the open item, up to its text. Empty if that item has no deltas."""

    def start(self) -> bytes:
        return self._event("response.created", {"response": self._response}) + self.keep_alive()

    def write(self, choice: int, events: list[ReplyEvent]) -> bytes:
        data = b""
        for event in self._logprob_matcher.attach(events) if self._logprob_matcher else events:
            if isinstance(event, (Content, Reasoning, Arguments)):
                if type(event) is not self._open_type:
                    item = MessageItem() if isinstance(event, Content) else ReasoningItem()
                    data += self._open_item(type(event), item)
                self._pieces.append(event.text)
                if self._delta_prefix:
                    self._sequence_number += 1
                    data += _DELTA_EVENT % (self._delta_prefix, dumps(event.text), self._sequence_number)
            elif isinstance(event, TextWithLogprobs):
                data += self._text_with_logprobs(event)
            elif isinstance(event, CallBegan):
                tool = self._tools.client_tool(event.name)
                item_class = CustomCallItem if tool.is_custom else FunctionCallItem
                data += self._open_item(Arguments, item_class(event.id, tool))
                data += self.write(choice, [Arguments(event.arguments)] if event.arguments else [])
            elif isinstance(event, CallEnded):
                data += self._close_item("completed")
            elif isinstance(event, Finished):
                self._finished = event
                data += self._close_item("incomplete" if event.reason == "length" else "completed")
        return data

    def keep_alive(self) -> bytes:
        return self._event("response.in_progress", {"response": self._response})

    async def end(self, error: ApiError | None) -> bytes:
        data = b""
        if error:
            # The event has the error in both forms: SDKs raise on the nested one, but their types ask for the flat one.
            nested = openai_error(error)
            flat = {"code": error.code or _failure_code(error), "message": error.message, "param": error.param}
            data = self._abandon_item() + self._event("error", flat | nested)
        response = await self._final_response(error)
        return data + self._event(f"response.{response['status']}", {"response": response})

    async def whole(self, choices: list[list[ReplyEvent]]) -> Json:
        self.write(0, choices[0])
        return await self._final_response(None)

    async def failed(self, choices: list[list[ReplyEvent]], failure: TurnFailure) -> Json:
        self.write(0, choices[0])
        self._abandon_item()
        return await self._final_response(failure)

    async def _final_response(self, error: ApiError | None) -> Json:
        """The response is stored before the client hears of its end, so that the next turn finds it on any replica."""
        response = self._response | {"output": self._output}
        if error:
            failure = {"code": _failure_code(error), "type": error.code or "server_error", "message": error.message}
            response |= {"status": "failed", "error": failure}
        else:
            assert self._finished
            response |= {"usage": _usage(self._finished.usage), **handover_fields(self._finished)}
            if self._finished.reason == "length":
                reason = "content_filter" if self._finished.cut_off_by == "content_filter" else "max_output_tokens"
                response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
            else:
                response |= {"status": "completed", "completed_at": int(time.time())}
        if self._save and not await self._save(response):
            response["store"] = False
        return response

    def _text_with_logprobs(self, event: TextWithLogprobs) -> bytes:
        data = b"" if self._open_type is Content else self._open_item(Content, MessageItem())
        item = self._item
        assert isinstance(item, MessageItem)
        self._pieces.append(event.text)
        item.logprobs += event.logprobs
        kind, fields = item.delta
        return data + self._item_events(item, [(kind, fields | {"delta": event.text, "logprobs": event.logprobs})])

    def _open_item(self, kind: type, item: OutputItem) -> bytes:
        data = self._close_item("completed")
        self._item, self._open_type = item, kind
        self._pieces = []
        self._delta_prefix = b""
        if item.delta:
            name, fields = item.delta
            head = dumps({"type": name, **self._item_position(item), **fields})[:-1]  # without the closing brace
            self._delta_prefix = b'event: %b\ndata: %b,"delta":' % (name.encode(), head)
        added = {"output_index": len(self._output), "item": item.as_json("", "in_progress")}
        return data + self._event("response.output_item.added", added) + self._item_events(item, item.opening_events())

    def _close_item(self, status: str) -> bytes:
        item = self._item
        self._item = self._open_type = None
        if item is None:
            return b""
        text = "".join(self._pieces)
        written = item.as_json(text, status)
        done = {"output_index": len(self._output), "item": written}
        data = self._item_events(item, item.closing_events(text)) + self._event("response.output_item.done", done)
        self._output.append(written)
        return data

    def _abandon_item(self) -> bytes:
        """After an error, text is closed as incomplete. A call is left open, so that no client runs it."""
        return b"" if isinstance(self._item, CallItem) else self._close_item("incomplete")

    def _item_position(self, item: OutputItem) -> Json:
        return {"item_id": item.id, "output_index": len(self._output)}

    def _item_events(self, item: OutputItem, events: ItemEvents) -> bytes:
        return b"".join(self._event(kind, self._item_position(item) | fields) for kind, fields in events)

    def _event(self, kind: str, fields: Json) -> bytes:
        self._sequence_number += 1
        data = dumps({"type": kind, **fields, "sequence_number": self._sequence_number})
        return b"event: %b\ndata: %b\n\n" % (kind.encode(), data)


def _failure_code(error: ApiError) -> str:
    """A failed response may have one of only a few codes. Codex retries unless the code blames the prompt."""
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
