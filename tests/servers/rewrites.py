"""The rewrites of docs/prompts.md that hold for every template. A test of any other says what it expects."""

from itertools import takewhile


def rewritten(body):
    """The request that, sent directly, has the prompt that `body` may have through us."""
    body = dict(body)
    # `none` leaves the tools out. Any other choice keeps them all, where SGLang would keep only a named one.
    if body.pop("tool_choice", None) == "none":
        body.pop("tools", None)
    if "messages" in body:
        body["messages"] = _with_results_in_order(_without_developer(body["messages"]))
    return body


def _without_developer(messages):
    leading = list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))
    if any(message["role"] == "developer" for message in leading):
        merged = {"role": "system", "content": "\n\n".join(message["content"] for message in leading)}
        messages = [merged, *messages[len(leading) :]]
    return [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]


def _with_results_in_order(messages):
    results = {message["tool_call_id"]: message for message in messages if message["role"] == "tool"}
    ids = {call["id"] for message in messages for call in message.get("tool_calls", ())}
    ordered = []
    for message in messages:
        if message.get("tool_call_id") not in ids:
            ordered.append(message)
        for call in message.get("tool_calls", ()):
            not_run = {"role": "tool", "tool_call_id": call["id"], "content": "The call was not run."}
            ordered.append(results.get(call["id"], not_run))
    return ordered
