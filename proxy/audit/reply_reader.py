"""Reads a reply's bytes in any dialect, streamed or not. Nothing is repaired: a client would not repair it either."""

from collections.abc import Callable

from engine_adapter import EngineError, EventSplitter, Json, dumps, error_from_json, loads, text_of
from proxy.audit.received import ReceivedCall, ReceivedChoice, Reply
from proxy.audit.request_reader import CHAT, MESSAGES, RESPONSES
from proxy.dialects.flat_tools import ClientTool, custom_arguments

_STOP_REASONS = {
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}
"""The Messages API's stop reasons, in Chat's words. Any other means `stop`."""
_INPUT_TOKEN_FIELDS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class UnreadableReply(ValueError):
    """The bytes are not a reply in the route's dialect."""


class ReplyReader:
    """Builds a `Reply` from a body that comes in pieces, cut anywhere. `reply` grows with each event of a stream."""

    def __init__(self, route: str, content_type: str, max_event_bytes: int) -> None:
        self.reply = Reply()
        self._read = _READERS[route]
        self._framer = EventSplitter(max_event_bytes) if content_type.startswith("text/event-stream") else None
        self._unstreamed = bytearray()

    def feed(self, chunk: bytes) -> None:
        if framer := self._framer:
            self._read_payloads(lambda: framer.feed(chunk))
        else:
            self._unstreamed += chunk

    def close(self) -> Reply:
        self._read_payloads(self._framer.close if self._framer else lambda: [bytes(self._unstreamed)])
        return self.reply

    def _read_payloads(self, payloads: Callable[[], list[bytes]]) -> None:
        """`payloads` is a function so that an error in the framing is caught here too."""
        reply, read = self.reply, self._read
        try:
            for payload in payloads():
                if payload == b"[DONE]":
                    continue
                event = loads(payload)
                if event.get("error") or event.get("type") == "error":
                    reply.error = reply.error or error_from_json(event)
                else:
                    read(reply, event)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, EngineError) as error:
            raise UnreadableReply from error


def _read_chat(reply: Reply, event: Json) -> None:
    if usage := event.get("usage"):
        _set_usage(reply, usage.get("prompt_tokens"), usage.get("completion_tokens"))
    for wire in event.get("choices") or ():
        choice = reply.choice(wire.get("index") or 0)
        delta = wire.get("delta") or wire.get("message") or {}
        if text := delta.get("content"):
            choice.text_pieces.append(text_of(text))
        if text := delta.get("reasoning") or delta.get("reasoning_content"):
            choice.reasoning_pieces.append(text_of(text))
        for piece in delta.get("tool_calls") or ():
            _add_chat_call(choice, piece, is_streamed="delta" in wire)
        if delta.get("refusal") or delta.get("audio"):
            choice.has_other_output = True
        if finish := wire.get("finish_reason"):
            choice.finish = text_of(finish)
            choice.met_stop_string = isinstance(wire.get("stop_reason") or wire.get("matched_stop"), str)


def _add_chat_call(choice: ReceivedChoice, piece: Json, is_streamed: bool) -> None:
    function = piece.get("function") or {}
    if custom := piece.get("custom"):
        function = {"name": custom["name"], "arguments": custom_arguments(custom["input"])}
    name = text_of(function.get("name"))
    index = piece.get("index") if is_streamed else len(choice.calls)
    if index is None:  # Some servers send no index. A name then starts a new call.
        index = len(choice.calls) if name else len(choice.calls) - 1
    call = choice.calls.setdefault(index, ReceivedCall())
    if name != call.name:  # Some servers repeat the name in each piece.
        call.name += name
    call.pieces.append(_json_text(function.get("arguments")))


def _read_responses(reply: Reply, event: Json) -> None:
    """A server may parse its output again for the last event, so what was streamed before it is what counts."""
    choice = reply.choice()
    match event.get("type"):
        case "response.output_text.delta":
            choice.text_pieces.append(text_of(event["delta"]))
        case "response.reasoning_text.delta" | "response.reasoning_summary_text.delta":
            choice.reasoning_pieces.append(text_of(event["delta"]))
        case "response.output_item.done":
            _add_call_item(choice, event["item"])
        case "response.completed" | "response.incomplete" | "response.failed":
            _end_response(reply, event["response"])
        case None:
            _end_response(reply, event)


def _end_response(reply: Reply, response: Json) -> None:
    """Read the whole response. Its text and calls are used only where none were streamed."""
    choice = reply.choice()
    status = response.get("status")
    usage = response.get("usage") or {}
    _set_usage(reply, usage.get("input_tokens"), usage.get("output_tokens"))
    whole = ReceivedChoice()
    for item in response.get("output") or ():
        parts = [*(item.get("content") or item.get("summary") or ())]
        pieces = whole.reasoning_pieces if item.get("type") == "reasoning" else whole.text_pieces
        pieces += (text_of(part.get("text")) for part in parts)
        whole.has_other_output |= any(part.get("type") == "refusal" for part in parts)
        _add_call_item(whole, item)
    if not (choice.text_pieces or choice.calls):
        choice.text_pieces = whole.text_pieces
    choice.reasoning_pieces = choice.reasoning_pieces or whole.reasoning_pieces
    choice.calls = choice.calls or whole.calls
    choice.has_other_output |= whole.has_other_output
    if status == "failed":
        reply.error = reply.error or error_from_json(response.get("error") or "The response failed.")
    elif status == "incomplete":
        choice.finish = "length"
    elif status == "completed":
        choice.finish = "tool_calls" if choice.calls else "stop"


def _add_call_item(choice: ReceivedChoice, item: Json) -> None:
    kind = item.get("type")
    if kind in ("function_call", "custom_tool_call"):
        arguments = _json_text(item.get("arguments")) if kind == "function_call" else custom_arguments(item["input"])
        name = ClientTool(text_of(item.get("name")), item.get("namespace")).flat_name
        choice.calls[len(choice.calls)] = ReceivedCall(name, [arguments])
    elif kind not in ("message", "reasoning"):
        choice.has_other_output = True


def _read_messages(reply: Reply, event: Json) -> None:
    choice = reply.choice()
    match event.get("type"):
        case "content_block_delta":
            delta = event["delta"]
            _add_block(choice, event["index"], delta)
            if (piece := text_of(delta.get("partial_json"))) and (call := choice.calls.get(event["index"])):
                # A streamed call opens with an empty object, which its pieces replace.
                call.pieces[:1] = [""]
                call.pieces.append(piece)
        case "content_block_start":
            _add_block(choice, event["index"], event["content_block"])
        case "message_start":
            _end_message(reply, {}, event["message"].get("usage") or {})
        case "message_delta":
            _end_message(reply, event["delta"], event.get("usage") or {})
        case "message" | None:
            for index, block in enumerate(event["content"]):
                _add_block(choice, index, block)
            _end_message(reply, event, event.get("usage") or {})


def _add_block(choice: ReceivedChoice, index: int, block: Json) -> None:
    match block.get("type"):
        case "text" | "text_delta":
            choice.text_pieces += filter(None, [text_of(block.get("text"))])
        case "thinking" | "thinking_delta":
            choice.reasoning_pieces.append(text_of(block.get("thinking")))
        case "tool_use":
            choice.calls[index] = ReceivedCall(text_of(block.get("name")), [_json_text(block.get("input") or {})])
        case "server_tool_use" | "mcp_tool_use":
            choice.has_other_output = True


def _end_message(reply: Reply, ending: Json, usage: Json) -> None:
    _set_usage(reply, sum(usage.get(name) or 0 for name in _INPUT_TOKEN_FIELDS) or None, usage.get("output_tokens"))
    if reason := ending.get("stop_reason"):
        choice = reply.choice()
        choice.finish = _STOP_REASONS.get(reason, "stop")
        choice.met_stop_string = reason == "stop_sequence"


def _set_usage(reply: Reply, prompt: object, completion: object) -> None:
    if isinstance(prompt, int) and prompt >= 0:
        reply.prompt_tokens = prompt
    if isinstance(completion, int) and completion >= 0:
        reply.completion_tokens = completion


def _json_text(arguments: object) -> str:
    return dumps(arguments).decode() if isinstance(arguments, dict | list) else text_of(arguments)


_READERS: dict[str, Callable[[Reply, Json], None]] = {
    CHAT: _read_chat,
    RESPONSES: _read_responses,
    MESSAGES: _read_messages,
}
