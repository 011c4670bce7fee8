"""A Chat Completions body becomes a `Request`."""

from functools import partial
from typing import TypeVar

from engine_adapter import Json, without
from proxy.dialects.chat.body import ChatBody, ChatResponseFormat
from proxy.dialects.chat.conversation import read_message
from proxy.dialects.chat.tools import read_tool_choice, read_tools, with_original_entries
from proxy.dialects.chat.writer import ChatWriter
from proxy.dialects.common_fields import OutputFormat
from proxy.dialects.refusals import REFUSED_ON_CHAT, refuse, refuse_paths, refuse_templates
from proxy.dialects.request_objects import invalid, with_paths
from proxy.dialects.writer import TranslatedRequest
from proxy.request import Message, Request

T = TypeVar("T")

_SCHEMA_PATH = "response_format.json_schema"


def read(data: Json) -> TranslatedRequest:
    body = ChatBody.read(data)
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "it needs logprobs to be true")
    refuse(body.undeclared, REFUSED_ON_CHAT)
    refuse_templates(body.undeclared)
    refuse_paths(body.undeclared)
    extra = without(body.undeclared, *REFUSED_ON_CHAT) | _fields_with_unusual_values(body, data)
    tools = read_tools(body.tools)
    output = _output_format(body.response_format)
    messages = [read_message(*message) for message in with_paths(body.messages, "messages")]
    output_schema = output.output_schema(_SCHEMA_PATH)
    limit = body.max_completion_tokens or body.max_tokens
    effort = body.thinking.effort or body.reasoning_effort or body.reasoning.effort
    reasoning_budget = None if body.thinking_token_budget == -1 else body.thinking_token_budget
    options = body.stream_options
    request = Request(
        model=body.model,
        messages=messages,
        tools=with_original_entries(tools.tools, body.tools),
        tool_choice=read_tool_choice(body.tool_choice, body.parallel_tool_calls),
        sampling=body.sampling(
            limit if limit and limit > 0 else None,
            logit_bias=body.logit_bias,
            logprobs=max(body.top_logprobs, 0) if body.logprobs else None,
        ),
        n=body.n,
        stop=body.stop,
        stream=body.stream,
        reports_progress=body.stream and options.continuous_usage_stats and options.include_usage,
        output_schema=output_schema,
        output_label=output.label,
        # We continue only plain text. In every other case, the field is left for the server's chat route to honour.
        prefill=bool(extra.get("continue_final_message")) and _is_plain_answer(messages[-1]) and output_schema is None,
        thinking=_first_given(body.thinking.enabled, body.reasoning.enabled, body.enable_thinking),
        reasoning_effort=effort if isinstance(effort, str) else None,
        reasoning_budget=_first_given(body.thinking.budget_tokens, reasoning_budget, body.reasoning.max_tokens),
        template_kwargs=body.chat_template_kwargs | ({"documents": body.documents} if body.documents else {}),
        extra=extra,
    )
    return TranslatedRequest(request, partial(ChatWriter, request, tools, options.include_usage))


def _fields_with_unusual_values(body: ChatBody, data: Json) -> Json:
    """OpenAI's fields whose value only some servers take. They are passed on, for the server to honour or refuse."""
    is_unusual = {
        "max_tokens": body.max_tokens in (0, -1) and not body.max_completion_tokens,
        "top_logprobs": body.top_logprobs == -1,
        "reasoning_effort": isinstance(body.reasoning_effort, float),
    }
    fields = {name: getattr(body, name) for name in is_unusual if is_unusual[name]}
    if body.response_format.type == "structural_tag":
        fields["response_format"] = data["response_format"]
    return fields


def _output_format(given: ChatResponseFormat) -> OutputFormat:
    if given.type == "structural_tag":
        return OutputFormat()  # The server enforces it.
    if given.type != "text" and given.flat_schema is not None and not given.json_schema:
        return OutputFormat.read({"type": "json_schema", "schema": given.flat_schema})
    return OutputFormat.read((given.json_schema or {}) | {"type": given.type}, _SCHEMA_PATH)


def _is_plain_answer(message: Message) -> bool:
    return message.role == "assistant" and isinstance(message.content, str) and not message.calls


def _first_given(*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)
