"""A Messages body becomes a `Request`."""

from dataclasses import replace

from engine_adapter import Json
from proxy.dialects.error_bodies import THREAD_UNSUPPORTED
from proxy.dialects.messages.body import MessagesBody
from proxy.dialects.messages.conversation import read_conversation, read_system
from proxy.dialects.messages.tools import read_tool_choice, read_tools, tools_on_offer
from proxy.dialects.messages.writer import EmptyMessageWriter, MessagesWriter
from proxy.dialects.refusals import REFUSED_ON_MESSAGES, refuse
from proxy.dialects.request_objects import invalid, missing, with_paths
from proxy.dialects.server_fields import PASSED_ON_MESSAGES, server_fields
from proxy.dialects.writer import TranslatedRequest
from proxy.errors import ApiError
from proxy.request import Request


def read(data: Json) -> TranslatedRequest:
    translated = read_for_counting(data)
    request = translated.request
    if request.sampling.max_tokens is None:
        raise missing("max_tokens")
    if request.sampling.max_tokens == 0:
        # This asks only that the prompt be cached. Engines write at least one token, which is then left out.
        one_token = replace(request, sampling=replace(request.sampling, max_tokens=1))
        return TranslatedRequest(one_token, EmptyMessageWriter)
    return translated


def read_for_counting(data: Json) -> TranslatedRequest:
    """Translate all of the body. Unlike `read`, this needs no `max_tokens`, which a request to count tokens lacks."""
    if data.get("thread") is not None:  # It is not in `refusals.py`, since the SDK acts on its own error code.
        message = "'thread' is not supported: send the whole conversation without it."
        raise ApiError(400, message, code=THREAD_UNSUPPORTED, param="thread")
    body = MessagesBody.read(data)
    refuse(body.undeclared, REFUSED_ON_MESSAGES)
    messages, tool_changes, effort = read_conversation(with_paths(body.messages, "messages"))
    if not messages:
        raise invalid("messages", "every message is empty")
    offered = tools_on_offer(body.tools, tool_changes)
    request = Request(
        model=body.model,
        messages=read_system(with_paths(body.system, "system")) + messages,
        tools=read_tools(offered),
        tool_choice=read_tool_choice(body.tool_choice, offered),
        sampling=body.sampling(body.max_tokens),
        stop=body.stop_sequences,
        stream=body.stream,
        output_schema=_output_schema(body),
        prefill=messages[-1].role == "assistant" and bool(messages[-1].content) and not messages[-1].calls,
        thinking=body.thinking.enabled,
        reasoning_effort=effort or body.output_config.effort,
        reasoning_budget=body.thinking.budget_tokens,
        template_kwargs=body.chat_template_kwargs,
        extra=server_fields(data, PASSED_ON_MESSAGES),
    )
    return TranslatedRequest(request, MessagesWriter)


def _output_schema(body: MessagesBody) -> Json | None:
    if body.output_config.format:
        return body.output_config.format.output_schema("output_config.format")
    return body.output_format.output_schema("output_format")
