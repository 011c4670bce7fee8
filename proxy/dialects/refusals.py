"""The fields that each dialect refuses. The tables apply only to fields that the dialect's body does not declare."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from engine_adapter import Json
from proxy.dialects.request_objects import unsupported


class Refusal(NamedTuple):
    """Why a field is refused."""

    reason: str
    harmless: object = None
    """A value that is accepted, because it asks for what we do anyway."""


_ONLY_AT_OPENAI = "it needs a service that only OpenAI runs"
_ONLY_AT_ANTHROPIC = "it needs a service that only Anthropic runs"
_NO_TEMPLATES = "a request may not supply a template"

REFUSED_ON_CHAT = {
    "functions": Refusal("use tools", []),
    "function_call": Refusal("use tool_choice"),
    "modalities": Refusal("replies are text", ["text"]),
    "audio": Refusal("replies are text"),
    "moderation": Refusal(_ONLY_AT_OPENAI),
    "web_search_options": Refusal(_ONLY_AT_OPENAI),
}

_CHAT_FIELDS = dict.fromkeys(
    ["logit_bias", "logprobs", "max_completion_tokens", "reasoning_effort", "response_format"],
    Refusal("it is a field of /v1/chat/completions"),
) | {"n": Refusal("a reply has one choice", 1), "chat_template": Refusal(_NO_TEMPLATES)}
"""Responses and Messages ignore fields that they do not know, but ignoring one of these would change the answer."""

REFUSED_ON_RESPONSES = _CHAT_FIELDS | {
    "background": Refusal("a response runs only while its client waits", False),
    "conversation": Refusal("use previous_response_id, or send the whole history"),
    "enable_response_messages": Refusal("a reply holds items, not the model's raw messages", False),
    "max_tokens": Refusal("use max_output_tokens"),
    "messages": Refusal("use input"),
    "moderation": Refusal(_ONLY_AT_OPENAI),
    "previous_input_messages": Refusal("use input", []),
    "prompt": Refusal(_ONLY_AT_OPENAI),
}

REFUSED_ON_MESSAGES = _CHAT_FIELDS | {
    "compaction": Refusal(_ONLY_AT_ANTHROPIC),
    "container": Refusal(_ONLY_AT_ANTHROPIC),
    "mcp_servers": Refusal(_ONLY_AT_ANTHROPIC, []),
    "resumption": Refusal(_ONLY_AT_ANTHROPIC),
    "stop": Refusal("use stop_sequences"),
}

# Servers keep adding fields that take a template or a path, so we recognise them by the words in their names.
_TEMPLATE = re.compile(r"template(?!_kwargs$)")
_PATH = re.compile(r"(^|_)(path|file|filename|dir)s?(_|$)|^(adapters|draft_model)$")


def refuse(fields: Json, refusals: Mapping[str, Refusal]) -> None:
    for name, value in fields.items():
        if (refusal := refusals.get(name)) and value != refusal.harmless:
            raise unsupported(name, refusal.reason)


def refuse_templates(fields: Json) -> None:
    """A server would run a client's template, even one that is hidden in `chat_template_kwargs`."""
    variables = fields.get("chat_template_kwargs")
    if isinstance(variables, dict) and "chat_template" in variables:
        raise unsupported("chat_template", _NO_TEMPLATES)
    _refuse_matching(fields, _TEMPLATE, _NO_TEMPLATES)


def refuse_paths(fields: Json) -> None:
    _refuse_matching(fields, _PATH, "a request may not name a path on the server")


def _refuse_matching(fields: Json, words: re.Pattern[str], reason: str) -> None:
    for name, value in fields.items():
        if value is not None and words.search(name):
            raise unsupported(name, reason)
