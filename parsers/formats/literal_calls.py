"""Formats whose arguments are literals in a notation other than JSON."""

from parsers.declaration import Between, CallSyntax, Format, LiteralBody, Section
from parsers.formats.common import LLAMA_FUNCTION_TAG, LLAMA_JSON_CALL, PYTHON_CALLS, THINK

PYTHONIC = Format(
    name="pythonic",
    models="Llama 4, Llama 3.2 1B and 3B, LFM2",
    reasoning=(THINK,),
    calls=(
        Section(PYTHON_CALLS, separator=", "),
        Section(PYTHON_CALLS, "<|python_start|>", "<|python_end|>", separator=", "),
        Section(PYTHON_CALLS, "<|tool_call_start|>", "<|tool_call_end|>", separator=", "),
        Section(PYTHON_CALLS, "<|python_tag|>", separator=", "),
        Section(LLAMA_JSON_CALL, separator=None, borrowed=True),
        LLAMA_FUNCTION_TAG,
    ),
    ends=("<|eot|>", "<|eom|>", "<|eot_id|>"),
)

GEMMA4 = Format(
    name="gemma4",
    models="Gemma 4",
    reasoning=(Between("<|channel>thought\n", "\n<channel|>"), Between("<|channel>", "<channel|>")),
    calls=(
        Section(
            CallSyntax(
                "<|tool_call>call:{name}", LiteralBody('<|"|>'), "<tool_call|>", variants=("<|tool_call>{name}",)
            )
        ),
    ),
    ends=("<turn|>", "<|tool_response>"),
)
