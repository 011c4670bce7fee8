"""A Responses body, with the stored items that it refers to, becomes a `Request`."""

from dataclasses import replace
from functools import partial

from engine_adapter import Json
from proxy.dialects.refusals import REFUSED_ON_RESPONSES, refuse
from proxy.dialects.request_objects import Name, RequestObject, missing, with_paths
from proxy.dialects.responses.body import ResponsesBody
from proxy.dialects.responses.conversation import is_unfinished, read_items
from proxy.dialects.responses.echo import echo_settings
from proxy.dialects.responses.stored_responses import StoredHistory, StoredResponses
from proxy.dialects.responses.tools import read_tool_choice, read_tools
from proxy.dialects.responses.writer import ResponsesWriter
from proxy.dialects.server_fields import PASSED_ON_RESPONSES, server_fields
from proxy.dialects.writer import TranslatedRequest
from proxy.offload import offloaded
from proxy.request import Message, Request

_KEEP_PAST_REASONING = {
    "preserve_thinking": True,
    "keep_past_thinking": True,
    "clear_thinking": False,
    "truncate_history_thinking": False,
}
"""The variables that make a template show the reasoning of earlier turns. Each template knows one, or none."""

FIELD_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
"""Errors from outside the dialects name a field as Chat does. These are the same fields' names in Responses."""


class _ItemReference(RequestObject):
    """An input item that stands for an output item of a stored response."""

    id: Name


async def read(data: Json, size: int, stored: StoredResponses) -> TranslatedRequest:
    """`size` is the body's size in bytes. With its stored items, a large request is translated in a thread."""
    body = ResponsesBody.read(data)
    refuse(body.undeclared, REFUSED_ON_RESPONSES)
    earlier = await stored.history(body.previous_response_id) if body.previous_response_id else StoredHistory([])
    referenced = await stored.items(_referenced_ids(body.input))
    items = [referenced.get(position, item) for position, item in enumerate(body.input)]
    return await offloaded(partial(_translate, data, body, earlier, items, stored), size=size + stored.bytes_read)


def with_truncation(data: Json, translated: TranslatedRequest) -> TranslatedRequest | None:
    """The request to send if the prompt proves too long, or None if the client does not allow truncation.

    It is not sent first, because few engines can cut a prompt.
    """
    if data.get("truncation") != "auto":
        return None
    request = translated.request
    return translated._replace(request=replace(request, extra={**request.extra, "truncate_prompt_tokens": -1}))


def _referenced_ids(items: list[Json]) -> dict[int, str]:
    """The id in each `item_reference`, by its position. A reference may leave out its type, as a message may."""
    return {
        position: _ItemReference.read(item, f"input[{position}]").id
        for position, item in enumerate(items)
        if item.get("type") == "item_reference" or (not item.get("type") and "id" in item and "role" not in item)
    }


def _translate(
    data: Json, body: ResponsesBody, earlier: StoredHistory, items: list[Json], stored: StoredResponses
) -> TranslatedRequest:
    all_items = [*with_paths(earlier.items, "previous_response_id"), *with_paths(items, "input")]
    tools = read_tools(body.tools, all_items)
    messages = [Message("system", body.instructions)] if body.instructions else []
    messages += read_items(all_items, tools)
    if not messages:
        raise missing("input")
    messages, variables = _apply_reasoning_context(messages, body.reasoning.context)
    output_schema = body.text.format.output_schema("text.format")
    request = Request(
        model=body.model,
        messages=messages,
        tools=tools.tools,
        tool_choice=read_tool_choice(body.tool_choice, body.parallel_tool_calls, tools),
        sampling=body.sampling(body.max_output_tokens, body.logit_bias, body.logprobs),
        stop=body.stop,
        ends_with_whole_reply=True,
        stream=body.stream,
        output_schema=output_schema,
        output_label=body.text.format.label,
        prefill=output_schema is None and bool(items) and is_unfinished(items[-1], messages[-1]),
        reasoning_effort=body.reasoning.effort,
        reasoning_budget=body.thinking_token_budget,
        template_kwargs=variables | body.chat_template_kwargs,
        extra=server_fields(data, PASSED_ON_RESPONSES),
    )
    is_stored = body.store and stored.enabled
    save = partial(stored.save, pending=earlier.followed_by(items)) if is_stored else None
    fields = echo_settings(body, data) | {"store": is_stored}
    if body.request_id:
        fields["id"] = body.request_id
    make_writer = partial(ResponsesWriter, fields, tools, save, with_logprobs=body.logprobs is not None)
    return TranslatedRequest(request, make_writer)


def _apply_reasoning_context(messages: list[Message], context: str) -> tuple[list[Message], Json]:
    """`reasoning.context` drops or keeps the reasoning from before the last user message.

    Gives the messages, and the template variables that keeping it needs.
    """
    last_user = max((at for at, message in enumerate(messages) if message.role == "user"), default=0)
    if context == "current_turn":
        past = (replace(message, reasoning=None) for message in messages[:last_user])
        not_empty = [message for message in past if message.role != "assistant" or message.content or message.calls]
        return not_empty + messages[last_user:], {}
    if context == "all_turns" and any(message.reasoning for message in messages[:last_user]):
        return messages, _KEEP_PAST_REASONING
    return messages, {}
