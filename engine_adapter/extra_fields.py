"""What we know about the extra fields that servers take in a Chat request, beyond OpenAI's own.

Most mean the same on a raw route. So a field that is not named here goes to the server on whichever route the request
takes.
"""

import secrets
from collections.abc import Mapping
from typing import Any

Fields = Mapping[str, Any]

CONSTRAINT_FIELDS = frozenset(
    {
        *("structured_outputs", "response_format", "regex", "ebnf", "grammar", "json_schema"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"),
    }
)
"""The fields in which a client gives a grammar of its own. A server takes one constraint at a time."""

HANDOVER_FIELDS = frozenset({"kv_transfer_params", "ec_transfer_params"})
"""The fields that pass a KV cache from one server to another. Older servers answer them only unstreamed."""

HINT_FIELDS = frozenset(
    {
        *("cache_control", "metadata", "prediction", "prompt_cache_key", "prompt_cache_options"),
        *("prompt_cache_retention", "safety_identifier", "service_tier", "store", "user", "verbosity"),
    }
)
"""OpenAI's fields that do not change the answer. A gateway's chat route may use them, but they can be left out."""

PREFILL_FIELDS = frozenset({"continue_final_message", "add_generation_prompt"})
"""The fields with which a client asks the server to continue the last message."""

_SET_THE_PROMPT = PREFILL_FIELDS | {
    *("add_special_tokens", "truncate_prompt_tokens", "generation_prompt", "task", "session_params", "raw"),
    *("prompt", "prompt_token_ids", "prompt_embeds", "input_ids", "input_embeds", "suffix", "system", "system_prompt"),
}
_SHAPE_THE_REPLY = {
    *("echo", "use_beam_search", "best_of", "prompt_logprobs", "logprob_token_ids", "n_probs"),
    *("stop_regex", "sampling_logprobs_mode", "routed_experts_prompt_start", "detokenize", "response_fields"),
    *("chat_format", "chat_parser", "parse_tool_calls", "preserved_tokens"),
}
_UNUSUAL_VALUES = {"reasoning_effort", "max_tokens", "top_logprobs"}
"""OpenAI's fields. They count as extra only with a value that OpenAI lacks, such as a number for an effort."""
_OURS = {"constraint"}
"""The bundled engine's field. It counts as chat-only so that a client's value is refused, and never reaches it."""
_CHAT_ONLY = _SET_THE_PROMPT | _SHAPE_THE_REPLY | _UNUSUAL_VALUES | _OURS
_DEFAULTS = {
    "add_generation_prompt": True,
    "best_of": 1,
    "prompt_logprobs": None,
    "detokenize": True,
    "max_tokens": -1,
    "reasoning_effort": None,
    "parse_tool_calls": None,
}
"""The value with which each of these fields asks for nothing. For any other field, that is any false value."""

_FOR_ONE_GENERATION = HANDOVER_FIELDS | {"min_tokens", "bootstrap_host", "bootstrap_port", "bootstrap_room"}
"""The fields that apply only to a turn's first generation."""
_ONE_FOR_EACH_CHOICE = {"rid", "extra_key", "cache_salt", "bootstrap_host", "bootstrap_port", "bootstrap_room"}
"""For each of these fields SGLang also takes a list, with one value for each choice."""


def chat_only_fields(fields: Fields) -> list[str]:
    """The names of the fields that ask for something that only the server's own chat route does."""
    return [name for name, value in fields.items() if _is_chat_only(name) and _asks_for_something(name, value)]


def raw_route_fields(fields: Fields) -> dict[str, Any]:
    """The fields that may be sent along with a rendered prompt."""
    return {name: value for name, value in fields.items() if name not in HINT_FIELDS and not _is_chat_only(name)}


def client_constraint(fields: Fields) -> dict[str, Any]:
    """The fields that hold the client's own regex, grammar or structural tag."""
    return {name: value for name, value in fields.items() if name in CONSTRAINT_FIELDS and value}


def is_handed_over(fields: Fields) -> bool:
    """Whether one server reads the prompt and another decodes. The handover serves only one generation."""
    return any(fields.get(name) is not None for name in (*HANDOVER_FIELDS, "bootstrap_room"))


def for_one_generation(fields: Fields, choice: int, is_retry: bool) -> dict[str, Any]:
    """The extra fields to send with one generation of the choice numbered `choice`."""
    sent = without(fields, *_FOR_ONE_GENERATION) if is_retry else dict(fields)
    for name in sent.keys() & _ONE_FOR_EACH_CHOICE:
        if isinstance(values := sent[name], list) and values:
            sent[name] = values[choice % len(values)]
    if "rid" in sent and (is_retry or (choice > 0 and sent["rid"] == fields["rid"])):
        # SGLang refuses an id that is in use, and aborts every request whose id begins with one that was closed.
        sent["rid"] = f"{secrets.token_hex(4)}-{sent['rid']}"
    return sent


def without_none(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def without(fields: Fields, *names: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def _is_chat_only(name: str) -> bool:
    if name.startswith("return_"):
        return name != "return_token_ids"
    return name in _CHAT_ONLY


def _asks_for_something(name: str, value: object) -> bool:
    return value != _DEFAULTS[name] if name in _DEFAULTS else bool(value)
