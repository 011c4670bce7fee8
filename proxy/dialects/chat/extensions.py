"""The Chat fields that we refuse. Every other field that we do not read is the upstream's to honour."""

import re
from collections.abc import Iterable

from engine_adapter.contract import Json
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
_UNSAFE_WORDS = {
    re.compile(r"template(?!_kwargs$)"): "a request may not supply a template",
    re.compile(r"(^|_)(path|file|filename|dir)s?(_|$)"): "a request may not name a path on the server",
}


def for_upstream(unknown: Json) -> Json:
    refuse(unknown, _REFUSED)
    refuse_templates_and_paths(unknown)
    return {name: value for name, value in unknown.items() if name not in _REFUSED}


def refuse_templates_and_paths(names: Iterable[str]) -> None:
    """A server would run the one and read the other."""
    for name in names:
        for words, reason in _UNSAFE_WORDS.items():
            if words.search(name):
                raise unsupported(name, reason)
