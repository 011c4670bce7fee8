"""The fields that we refuse. On Chat, every other field that we do not read is the upstream's to honour."""

import re

from engine_adapter import Json
from proxy.dialects.fields import Refusal, refuse
from proxy.dialects.wire import unsupported

_HOSTED = "it needs a service that only OpenAI runs"

_REFUSED = {
    "functions": Refusal("use tools", []),
    "function_call": Refusal("use tool_choice"),
    "modalities": Refusal("replies are text", ["text"]),
    "audio": Refusal("replies are text"),
    "moderation": Refusal(_HOSTED),
    "web_search_options": Refusal(_HOSTED),
}

# Servers keep adding fields of these kinds, so they are known by their words.
_TEMPLATE = re.compile(r"template(?!_kwargs$)")
_PATH = re.compile(r"(^|_)(path|file|filename|dir)s?(_|$)|^(adapters|draft_model)$")


def for_upstream(unknown: Json) -> Json:
    refuse(unknown, _REFUSED)
    refuse_templates(unknown)
    refuse_paths(unknown)
    return {name: value for name, value in unknown.items() if name not in _REFUSED}


def refuse_templates(fields: Json) -> None:
    """A server would run one, also if it came among the template's variables."""
    variables = fields.get("chat_template_kwargs")
    if isinstance(variables, dict) and "chat_template" in variables:
        fields = {"chat_template": ""}
    _refuse_named(fields, _TEMPLATE, "a request may not supply a template")


def refuse_paths(fields: Json) -> None:
    _refuse_named(fields, _PATH, "a request may not name a path on the server")


def _refuse_named(fields: Json, words: re.Pattern[str], reason: str) -> None:
    for name, value in fields.items():
        if value is not None and words.search(name):
            raise unsupported(name, reason)
