"""A server's reply in each dialect, with whatever text and calls a test gives it, valid or not."""

import json

from tests.replies import CHAT, MESSAGES, RESPONSES


def wire_reply(path, stream, text="", reasoning="", calls=(), cut_off=False):
    """The reply's content type, and its body in chunks. `calls` are pairs of a name and the arguments' text."""
    write = {CHAT: _chat, RESPONSES: _responses, MESSAGES: _messages}[path]
    written = write(stream, text, reasoning, calls, cut_off)
    if not stream:
        return "application/json", [json.dumps(written).encode()]
    frames = [
        ("" if path == CHAT else f"event: {event['type']}\n") + f"data: {json.dumps(event)}\n\n" for event in written
    ]
    return "text/event-stream", [frame.encode() for frame in frames] + [b"data: [DONE]\n\n"] * (path == CHAT)


def _pieces(text):
    return [text[at : at + 5] for at in range(0, len(text), 5)]


def _chat(stream, text, reasoning, calls, cut_off):
    finish = "length" if cut_off else "tool_calls" if calls else "stop"
    usage = {"prompt_tokens": 11, "completion_tokens": 7}
    if not stream:
        made = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
        message = {"content": text or None, "reasoning": reasoning or None, "tool_calls": made}
        return {"choices": [{"index": 0, "message": message, "finish_reason": finish}], "usage": usage}
    deltas = [{"reasoning_content": piece} for piece in _pieces(reasoning)]
    deltas += [{"content": piece} for piece in _pieces(text)]
    for index, (name, arguments) in enumerate(calls):
        functions = [{"name": name}, *({"arguments": piece} for piece in _pieces(arguments))]
        deltas += [{"tool_calls": [{"index": index, "function": function}]} for function in functions]
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": finish}]
    return [*({"choices": [{"index": 0, **choice}]} for choice in choices), {"choices": [], "usage": usage}]


def _responses(stream, text, reasoning, calls, cut_off):
    items = [{"type": "reasoning", "content": [{"type": "reasoning_text", "text": reasoning}]}] * bool(reasoning)
    items += [{"type": "message", "content": [{"type": "output_text", "text": text}]}] * bool(text)
    items += [{"type": "function_call", "name": name, "arguments": arguments} for name, arguments in calls]
    status, usage = "incomplete" if cut_off else "completed", {"input_tokens": 11, "output_tokens": 7}
    response = {"object": "response", "status": status, "error": None, "output": items, "usage": usage}
    if not stream:
        return response
    return [
        {"type": "response.created", "response": response | {"status": "in_progress", "output": []}},
        *({"type": "response.reasoning_text.delta", "delta": piece} for piece in _pieces(reasoning)),
        *({"type": "response.output_text.delta", "delta": piece} for piece in _pieces(text)),
        *({"type": "response.output_item.done", "item": item} for item in items),
        {"type": f"response.{status}", "response": response},
    ]


def _messages(stream, text, reasoning, calls, cut_off):
    ending = {"stop_reason": "max_tokens" if cut_off else "tool_use" if calls else "end_turn"}
    usage = {"input_tokens": 8, "cache_read_input_tokens": 3, "output_tokens": 7}
    texts = [(kind, said) for kind, said in (("thinking", reasoning), ("text", text)) if said]
    if not stream:
        blocks = [{"type": kind, kind: said} for kind, said in texts]
        blocks += [{"type": "tool_use", "name": name, "input": _input(arguments)} for name, arguments in calls]
        return {"type": "message", "content": blocks, "usage": usage, **ending}
    parts = [({"type": kind, kind: ""}, f"{kind}_delta", kind, said) for kind, said in texts]
    for name, arguments in calls:
        parts.append(({"type": "tool_use", "name": name, "input": {}}, "input_json_delta", "partial_json", arguments))
    events = [{"type": "message_start", "message": {"usage": usage | {"output_tokens": 0}}}, {"type": "ping"}]
    for index, (block, kind, key, said) in enumerate(parts):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        deltas = ({"type": kind, key: piece} for piece in _pieces(said))
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
    return [
        *events,
        {"type": "message_delta", "delta": ending, "usage": {"output_tokens": 7}},
        {"type": "message_stop"},
    ]


def _input(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments
