"""Formats whose arguments are JSON."""

from parsers.declaration import Between, CallSyntax, EnvelopeBody, Format, JsonBody, Section
from parsers.formats.common import (
    CHATML_END,
    DEEPSEEK_END,
    LLAMA_FUNCTION_TAG,
    LLAMA_JSON_CALL,
    PYTHON_CALLS,
    THINK,
    THINK_ON_OWN_LINES,
)

HERMES = Format(
    name="hermes",
    models="Hermes, Qwen 2.5 and 3, QwQ, Granite, and any model whose template knows no tools",
    reasoning=(THINK_ON_OWN_LINES,),
    calls=(
        Section(CallSyntax("<tool_call>\n", EnvelopeBody(), "\n</tool_call>"), separator="\n"),
        Section(CallSyntax("<|tool_call|>", EnvelopeBody(array=Between("[", "]"))), separator=", "),
    ),
    ends=(CHATML_END,),
)

DEEPSEEK_V3 = Format(
    name="deepseek-v3",
    models="DeepSeek V3 and R1",
    reasoning=(THINK_ON_OWN_LINES,),
    calls=(
        Section(
            CallSyntax(
                "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",
                JsonBody(),
                "\n```<｜tool▁call▁end｜>",
                variants=(
                    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```",
                    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}",
                    "<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>",
                ),
            ),
            "<｜tool▁calls▁begin｜>",
            "<｜tool▁calls▁end｜>",
            separator="\n",
            required=True,
        ),
    ),
    ends=(DEEPSEEK_END,),
)

DEEPSEEK_V31 = Format(
    name="deepseek-v31",
    models="DeepSeek V3.1",
    reasoning=(THINK,),
    calls=(
        Section(
            CallSyntax("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>", JsonBody(), "<｜tool▁call▁end｜>"),
            "<｜tool▁calls▁begin｜>",
            "<｜tool▁calls▁end｜>",
            required=True,
        ),
    ),
    ends=(DEEPSEEK_END,),
)

_KIMI_CALL = CallSyntax(
    "<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>",
    JsonBody(),
    "<|tool_call_end|>",
    variants=(
        "<|tool_call_begin|>{name}:{index}<|tool_call_argument_begin|>",
        "<|tool_call_begin|>{name}<|tool_call_argument_begin|>",
    ),
)

KIMI_K2 = Format(
    name="kimi-k2",
    models="Kimi K2 to K2.6",
    reasoning=(THINK,),
    calls=(
        Section(_KIMI_CALL, "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        Section(_KIMI_CALL, "<|tool_call_section_begin|>", "<|tool_call_section_end|>"),
    ),
    ends=(CHATML_END,),
    call_id="functions.{name}:{index}",
)

LLAMA_JSON = Format(
    name="llama-json",
    models="Llama 3.1 to 3.3",
    reasoning=(THINK,),
    calls=(
        Section(LLAMA_JSON_CALL, separator=None),
        Section(LLAMA_JSON_CALL, "<|python_tag|>", separator=None),
        Section(PYTHON_CALLS, separator=", ", borrowed=True),
        LLAMA_FUNCTION_TAG,
    ),
    ends=("<|eot_id|>", "<|eom_id|>"),
)

_MISTRAL_ARRAY = EnvelopeBody(after=', "id": "{id}"}', array=Between("[", "]"))

MISTRAL = Format(
    name="mistral",
    models="Mistral, Ministral, Magistral, Devstral",
    reasoning=(Between("[THINK]", "[/THINK]"), THINK),
    calls=(
        Section(CallSyntax("[TOOL_CALLS]{name}[ARGS]", JsonBody(), variants=("[TOOL_CALLS]{name}",))),
        Section(CallSyntax("[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]", JsonBody())),
        Section(CallSyntax("[TOOL_CALLS]", _MISTRAL_ARRAY), separator=", "),
        Section(CallSyntax("[TOOL_CALLS] ", _MISTRAL_ARRAY), separator=", "),
    ),
    ends=("</s>",),
    call_id="{id}",
)
