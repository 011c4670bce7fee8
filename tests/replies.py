"""Reads a reply of any dialect into one shape, checking it against the official SDK's types and order on the way."""

import json
from dataclasses import dataclass, field

from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.shared import ErrorResponse
from openai.types import ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

CHAT, RESPONSES, MESSAGES = PATHS = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]

_RESPONSES_EVENT = TypeAdapter(ResponseStreamEvent)
_MESSAGES_EVENT = TypeAdapter(RawMessageStreamEvent)
_STOP_REASONS = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"}


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    """Pairs of name and arguments, for the calls that a client would run."""
    ending: str | None = None
    """Chat's finish reason, or `error`."""
    error: dict | None = field(default=None, compare=False)
    tokens: tuple | None = field(default=None, compare=False)
    """Of the prompt and of the output."""
    call_ids: list = field(default_factory=list, compare=False)
    wire: dict | list | None = field(default=None, compare=False, repr=False)
    """The body, or the events."""

    def add_call(self, call_id, name, arguments):
        assert call_id and call_id not in self.call_ids
        self.call_ids.append(call_id)
        self.calls.append((name, json.loads(arguments) if isinstance(arguments, str) else arguments))


def read_reply(path, response):
    """`response` is an httpx response."""
    if response.headers["content-type"].startswith("text/event-stream"):
        return read_stream(path, response.content)
    if response.is_success:
        return read_body(path, response.json())
    return Reply(ending="error", error=read_error(path, response.json()), wire=response.json())


def read_error(path, body):
    if path.startswith(MESSAGES):
        ErrorResponse.model_validate(body)
    else:
        ErrorObject.model_validate(body["error"])
    return body["error"]


def read_body(path, body):
    reply = {CHAT: _completion, RESPONSES: _response, MESSAGES: _message}[path](body)
    reply.wire = body
    return reply


def read_stream(path, raw):
    events = events_of(raw, named=path != CHAT)
    reply = {CHAT: _chunks, RESPONSES: _response_events, MESSAGES: _message_events}[path](events)
    reply.wire = events
    return reply


def events_of(raw, named):
    *frames, rest = raw.decode().split("\n\n")
    assert rest == ""
    events = []
    for frame in frames:
        fields = dict(line.split(": ", 1) for line in frame.split("\n"))
        event = "[DONE]" if fields["data"] == "[DONE]" else json.loads(fields["data"])
        assert fields.get("event") == (event["type"] if named else None)
        events.append(event)
    return events


def _completion(body):
    ChatCompletion.model_validate(body)
    choice, usage = body["choices"][0], body["usage"]
    message = choice["message"]
    reply = Reply(message["content"] or "", message.get("reasoning", ""), ending=choice["finish_reason"])
    reply.tokens = usage["prompt_tokens"], usage["completion_tokens"]
    assert message.get("tool_calls") != []
    for call in message.get("tool_calls") or []:
        made = call[call["type"]]
        reply.add_call(call["id"], made["name"], made.get("arguments") or {"input": made["input"]})
    return reply


def _chunks(events):
    *chunks, last = events
    reply, calls = Reply(), []
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert len({chunk["id"] for chunk in chunks}) == 1
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk)
        if usage := chunk.get("usage"):
            reply.tokens = usage["prompt_tokens"], usage["completion_tokens"]
        for choice in (choice for choice in chunk["choices"] if choice["index"] == 0):
            assert reply.ending is None
            delta, reply.ending = choice["delta"], choice["finish_reason"]
            assert None not in delta.values() and delta.get("tool_calls") != []
            reply.text += delta.get("content", "")
            reply.reasoning += delta.get("reasoning", "")
            for call in delta.get("tool_calls", []):
                if call["index"] == len(calls):
                    assert call["type"] == "function"
                    calls.append([call["id"], call["function"]["name"], ""])
                else:
                    assert call == {"index": len(calls) - 1, "function": {"arguments": call["function"]["arguments"]}}
                calls[-1][2] += call["function"]["arguments"]
    if last != "[DONE]":
        reply.ending, reply.error = "error", read_error(CHAT, last)
        return reply
    assert reply.ending
    for call in calls:
        reply.add_call(*call)
    return reply


def _response(body):
    Response.model_validate(body)
    reply = Reply(error=body["error"])
    for item in body["output"]:
        if item["type"] == "message":
            reply.text += _item_text(item)
        elif item["type"] == "reasoning":
            reply.reasoning += _item_text(item)
        else:
            assert item["status"] == "completed"
            reply.add_call(item["call_id"], item["name"], item.get("arguments") or {"input": item["input"]})
    endings = {"completed": "tool_calls" if reply.calls else "stop", "incomplete": "length", "failed": "error"}
    reply.ending = endings[body["status"]]
    if usage := body["usage"]:
        reply.tokens = usage["input_tokens"], usage["output_tokens"]
    return reply


def _item_text(item):
    return "".join(part["text"] for part in item.get("content", [])) + item.get("arguments", "") + item.get("input", "")


def _response_events(events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    done, item, deltas = [], None, ""
    for event in events:
        _RESPONSES_EVENT.validate_python(event)
        assert event.get("output_index", len(done)) == len(done)
        if event["type"] == "response.output_item.added":
            assert item is None and _item_text(event["item"]) == ""
            item, deltas = event["item"], ""
        elif event["type"] == "response.output_item.done":
            assert event["item"]["id"] == item["id"] and _item_text(event["item"]) == deltas
            done.append(event["item"])
            item = None
        elif "item_id" in event:
            assert event["item_id"] == item["id"]
            deltas += event.get("delta", "")
            assert all(event[key] == deltas for key in ("text", "arguments", "input") if key in event)
    response = events[-1]["response"]
    assert events[-1]["type"] == f"response.{response['status']}" and response["output"] == done
    reply = _response(response)
    if response["status"] == "failed":
        assert events[-2]["type"] == "error"
        reply.error = read_error(RESPONSES, events[-2])
    else:
        assert item is None
    return reply


def _message(body):
    Message.model_validate(body)
    reply = Reply(ending=_STOP_REASONS.get(body["stop_reason"]))
    for block in body["content"]:
        reply.text += block.get("text", "")
        reply.reasoning += block.get("thinking", "")
        if block["type"] == "tool_use":
            reply.add_call(block["id"], block["name"], block["input"])
    usage = body["usage"]
    reply.tokens = usage["input_tokens"] + usage["cache_read_input_tokens"], usage["output_tokens"]
    return reply


def _message_events(events):
    *events, last = (event for event in events if event["type"] != "ping")
    message, block = events[0]["message"] | {"content": []}, None
    for event in events:
        _MESSAGES_EVENT.validate_python(event)
        assert event.get("index", len(message["content"])) == len(message["content"])
        if event["type"] == "content_block_start":
            assert block is None
            block = dict(event["content_block"])
        elif event["type"] == "content_block_delta":
            [(key, piece)] = (pair for pair in event["delta"].items() if pair[0] != "type")
            block[key] = block.get(key, "") + piece
        elif event["type"] == "content_block_stop":
            if block["type"] == "tool_use":
                block["input"] = json.loads(block.pop("partial_json"))
            message["content"].append(block)
            block = None
        elif event["type"] == "message_delta":
            assert block is None
            message |= event["delta"] | {"usage": event["usage"]}
    if last["type"] == "error":
        reply = _message(message | {"content": message["content"] + [b for b in [block] if b and "input" not in b]})
        reply.ending, reply.error = "error", read_error(MESSAGES, last)
        return reply
    assert last == {"type": "message_stop"} and message["stop_reason"]
    return _message(message)
