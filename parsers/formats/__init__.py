"""Every declared format, by name. docs/formats.md says how to add one."""

from parsers.declaration import Format
from parsers.formats import json_calls, literal_calls, message_turns, tagged_calls

NONE = Format("none", "any model: plain text, with nothing parsed")

FORMATS = {
    format.name: format
    for format in (
        json_calls.HERMES,
        tagged_calls.QWEN_XML,
        message_turns.HARMONY,
        message_turns.ONYX,
        json_calls.DEEPSEEK_V3,
        json_calls.DEEPSEEK_V31,
        tagged_calls.DEEPSEEK_DSML,
        json_calls.KIMI_K2,
        tagged_calls.KIMI_K3,
        tagged_calls.GLM,
        json_calls.LLAMA_JSON,
        literal_calls.PYTHONIC,
        json_calls.MISTRAL,
        literal_calls.GEMMA4,
        tagged_calls.MINIMAX,
        NONE,
    )
}
"""Detection tries them in this order."""
ALIASES = {"muse-spark": "onyx"}


def find_format(name: str) -> Format:
    key = name.strip().lower().replace("_", "-")
    try:
        return FORMATS[ALIASES.get(key, key)]
    except KeyError:
        raise ValueError(f"unknown format {name!r}; choose from {', '.join(FORMATS)}") from None
