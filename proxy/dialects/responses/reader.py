"""A Responses body, with the stored items that it refers to, becomes a `Request`."""

from dataclasses import replace
from functools import partial

from engine_adapter import Json
from proxy.dialects.fields import CHAT_FIELDS, Refusal, refuse
from proxy.dialects.responses.archive import Archive, History
from proxy.dialects.responses.body import Body, echo
from proxy.dialects.responses.conversation import is_unfinished, read_items
from proxy.dialects.responses.tools import read_tool_choice, read_tools
from proxy.dialects.responses.writer import ResponsesWriter
from proxy.dialects.server_fields import ON_RESPONSES, server_fields
from proxy.dialects.wire import Name, Wire, each, missing
from proxy.dialects.writer import Translation
from proxy.offload import offloaded
from proxy.request import Message, Request

_HOSTED = "it needs a service that only OpenAI runs"
_REFUSED = CHAT_FIELDS | {
    "background": Refusal("a response runs only while its client waits", False),
    "conversation": Refusal("use previous_response_id, or send the whole history"),
    "enable_response_messages": Refusal("a reply holds items, not the model's raw messages", False),
    "max_tokens": Refusal("use max_output_tokens"),
    "messages": Refusal("use input"),
    "moderation": Refusal(_HOSTED),
    "previous_input_messages": Refusal("use input", []),
    "prompt": Refusal(_HOSTED),
}
_KEEP_PAST_REASONING = {
    "preserve_thinking": True,
    "keep_past_thinking": True,
    "clear_thinking": False,
    "truncate_history_thinking": False,
}
"""Templates know the switch by these names."""

FIELD_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
"""The core and the engines blame fields by their names in Chat."""


class _Reference(Wire):
    id: Name


async def read(data: Json, size: int, archive: Archive) -> Translation:
    body = Body.read(data)
    refuse(body.unknown, _REFUSED)
    earlier = await archive.conversation(body.previous_response_id) if body.previous_response_id else History([])
    stored = await archive.items(_references(body.input))
    items = [stored.get(position, item) for position, item in enumerate(body.input)]
    return await offloaded(partial(_translate, data, body, earlier, items, archive), size=size + archive.bytes_read)


def truncating(data: Json, translation: Translation) -> Translation | None:
    """What to ask for if the prompt proves too long. Not asked at once, since few engines can cut a prompt."""
    if data.get("truncation") != "auto":
        return None
    request = translation.request
    return translation._replace(request=replace(request, extra={**request.extra, "truncate_prompt_tokens": -1}))


def _references(items: list[Json]) -> dict[int, str]:
    """A reference may leave out its type, as a message may."""
    return {
        position: _Reference.read(item, f"input[{position}]").id
        for position, item in enumerate(items)
        if item.get("type") == "item_reference" or (not item.get("type") and "id" in item and "role" not in item)
    }


def _translate(data: Json, body: Body, earlier: History, items: list[Json], archive: Archive) -> Translation:
    located = [*each(earlier.items, "previous_response_id"), *each(items, "input")]
    toolbox = read_tools(body.tools, located)
    messages = [Message("system", body.instructions)] if body.instructions else []
    messages += read_items(located, toolbox)
    if not messages:
        raise missing("input")
    messages, variables = _in_context(messages, body.reasoning.context)
    output_schema = body.text.format.output_schema("text.format")
    request = Request(
        model=body.model,
        messages=messages,
        tools=toolbox.tools,
        tool_choice=read_tool_choice(body.tool_choice, body.parallel_tool_calls, toolbox),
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
        extra=server_fields(data, ON_RESPONSES),
    )
    is_stored = body.store and archive.enabled
    save = partial(archive.save, pending=earlier.followed_by(items)) if is_stored else None
    fields = echo(body, data) | {"store": is_stored} | ({"id": body.request_id} if body.request_id else {})
    return Translation(request, partial(ResponsesWriter, fields, toolbox, save, scored=body.logprobs is not None))


def _in_context(messages: list[Message], context: str) -> tuple[list[Message], Json]:
    """`reasoning.context` decides on the reasoning before the last user message. Gives template variables too."""
    turn = max((at for at, message in enumerate(messages) if message.role == "user"), default=0)
    if context == "current_turn":
        past = (replace(message, reasoning=None) for message in messages[:turn])
        return [kept for kept in past if kept.role != "assistant" or kept.content or kept.calls] + messages[turn:], {}
    keeps = context == "all_turns" and any(message.reasoning for message in messages[:turn])
    return messages, _KEEP_PAST_REASONING if keeps else {}
