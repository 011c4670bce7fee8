"""What we know of the fields that servers add to a Chat request.

Most mean the same on a raw route, so one that is not named here goes along on whichever route the request takes.
"""

import secrets
from collections.abc import Mapping
from typing import Any

Fields = Mapping[str, Any]

CONSTRAINTS = frozenset(
    {
        *("structured_outputs", "response_format", "regex", "ebnf", "grammar", "json_schema"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"),
    }
)
"""A client's own grammar. A server takes one constraint at a time."""

HANDOVERS = frozenset({"kv_transfer_params", "ec_transfer_params"})
"""They pass a cache from one server to another. Older servers answer them only in an unstreamed reply."""

HINTS = frozenset(
    {
        *("cache_control", "metadata", "prediction", "prompt_cache_key", "prompt_cache_options"),
        *("prompt_cache_retention", "safety_identifier", "service_tier", "store", "user", "verbosity"),
    }
)
"""OpenAI's fields for a host. A gateway's chat route may use them, and a request is no worse without them."""

PREFILL = frozenset({"continue_final_message", "add_generation_prompt"})

_SET_THE_PROMPT = PREFILL | {
    *("add_special_tokens", "truncate_prompt_tokens", "generation_prompt", "task", "session_params", "raw"),
    *("prompt", "prompt_token_ids", "prompt_embeds", "input_ids", "input_embeds", "suffix", "system", "system_prompt"),
}
_SHAPE_THE_REPLY = {
    *("echo", "use_beam_search", "best_of", "prompt_logprobs", "logprob_token_ids", "n_probs"),
    *("stop_regex", "sampling_logprobs_mode", "routed_experts_prompt_start", "detokenize", "response_fields"),
    *("chat_format", "chat_parser", "parse_tool_calls", "preserved_tokens"),
}
_UNUSUAL_VALUES = {"reasoning_effort", "max_tokens", "top_logprobs"}
"""They come here only with a value that is one server's own, such as a number for an effort."""
_OURS = {"constraint"}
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
"""For other fields, a false value asks for nothing."""

_FOR_ONE_GENERATION = HANDOVERS | {"min_tokens", "bootstrap_host", "bootstrap_port", "bootstrap_room"}
_ONE_FOR_EACH_CHOICE = {"rid", "extra_key", "cache_salt", "bootstrap_host", "bootstrap_port", "bootstrap_room"}
"""SGLang takes a list of these."""


def for_the_chat_route(fields: Fields) -> list[str]:
    """The fields that ask for something that only the server's own chat route does."""
    return [name for name, value in fields.items() if _is_chat_only(name) and _asks(name, value)]


def for_a_raw_route(fields: Fields) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in HINTS and not _is_chat_only(name)}


def own_constraint(fields: Fields) -> dict[str, Any]:
    """The client's regex, grammar or structural tag, in the server's own words."""
    return {name: value for name, value in fields.items() if name in CONSTRAINTS and value}


def is_handed_over(fields: Fields) -> bool:
    """Whether one server reads the prompt and another decodes. That works for one generation."""
    return any(fields.get(name) is not None for name in (*HANDOVERS, "bootstrap_room"))


def for_one_generation(fields: Fields, choice: int, is_further: bool) -> dict[str, Any]:
    """One request becomes a generation for each choice, and further ones where the first does not do."""
    own = without(fields, *_FOR_ONE_GENERATION) if is_further else dict(fields)
    for name in own.keys() & _ONE_FOR_EACH_CHOICE:
        if isinstance(values := own[name], list) and values:
            own[name] = values[choice % len(values)]
    if "rid" in own and (is_further or (choice and own["rid"] == fields["rid"])):
        # SGLang refuses an id that is in use, and aborts every request whose id begins with one that was closed.
        own["rid"] = f"{secrets.token_hex(4)}-{own['rid']}"
    return own


def present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def without(fields: Fields, *names: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def _is_chat_only(name: str) -> bool:
    if name.startswith("return_"):
        return name != "return_token_ids"
    return name in _CHAT_ONLY


def _asks(name: str, value: object) -> bool:
    return value != _DEFAULTS[name] if name in _DEFAULTS else bool(value)
