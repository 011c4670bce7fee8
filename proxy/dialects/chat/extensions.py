"""What becomes of the Chat fields that we do not read: ignored, refused, or passed to the upstream.

Servers add fields of their own, and most only tune sampling. The exceptions would undo our work: they replace the
prompt or the template, name a file on the server, or reshape the stream that we parse.
"""

import re

from engine_adapter.contract import Json
from proxy.dialects.fields import Refusal, refuse
from proxy.dialects.wire import unsupported

_IGNORED = {
    "cache_control",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
    "verbosity",
}

_PROMPT = "the prompt comes from the messages and the model's own template"
_SHAPE = "the proxy sets the shape of the engine's output"
_HOSTED = "it needs a service that only OpenAI runs"

_REFUSED = {
    "functions": Refusal("use tools", []),
    "function_call": Refusal("use tool_choice"),
    "modalities": Refusal("replies are text", ["text"]),
    "audio": Refusal("replies are text"),
    "moderation": Refusal(_HOSTED),
    "web_search_options": Refusal(_HOSTED),
    **dict.fromkeys(
        [
            "add_special_tokens",
            "documents",
            "generation_prompt",
            "input_embeds",
            "input_ids",
            "prompt",
            "prompt_embeds",
            "prompt_token_ids",
            "suffix",
            "system",
            "system_prompt",
            "truncate_prompt_tokens",
        ],
        Refusal(_PROMPT),
    ),
    "add_generation_prompt": Refusal(_PROMPT, True),
    **dict.fromkeys(["continue_final_message", "raw"], Refusal(_PROMPT, False)),
    **dict.fromkeys(
        [
            "chat_format",
            "chat_parser",
            "constraint",
            "detokenize",
            "n_predict",
            "n_probs",
            "parse_tool_calls",
            "preserved_tokens",
            "prompt_logprobs",
            "reasoning_format",
            "response_fields",
            "skip_special_tokens",
            "spaces_between_special_tokens",
            "stop_token_ids",
        ],
        Refusal(_SHAPE),
    ),
    **dict.fromkeys(["echo", "include_stop_str_in_output", "no_stop_trim", "use_beam_search"], Refusal(_SHAPE, False)),
    **dict.fromkeys(["include_reasoning", "separate_reasoning", "stream_reasoning"], Refusal(_SHAPE, True)),
    **dict.fromkeys(["best_of", "n_cmpl"], Refusal(_SHAPE, 1)),
}

# Servers keep adding fields of these kinds, so they are known by their words.
_REFUSED_WORDS = {
    re.compile(r"template"): _PROMPT,
    re.compile(r"(^|_)(path|file|filename|dir)s?(_|$)"): "a request may not name a path on the server",
    re.compile(r"^return_"): _SHAPE,
}


def for_upstream(unknown: Json) -> Json:
    refuse(unknown, _REFUSED)
    extra = {name: value for name, value in unknown.items() if name not in _IGNORED and name not in _REFUSED}
    for name in extra:
        for words, reason in _REFUSED_WORDS.items():
            if words.search(name):
                raise unsupported(name, reason)
    return extra
