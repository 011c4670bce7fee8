"""Formats whose arguments are tagged parameters."""

from dataclasses import replace

from parsers.declaration import Between, CallSyntax, EnvelopeBody, Format, Section, TagsBody
from parsers.formats.common import CHATML_END, DEEPSEEK_END, THINK, THINK_ON_OWN_LINES

QWEN_XML = Format(
    name="qwen-xml",
    models="Qwen3-Coder, Qwen 3.5 and later, Nemotron 3",
    reasoning=(THINK_ON_OWN_LINES,),
    calls=(
        Section(
            CallSyntax(
                "<function={name}>\n", TagsBody("<parameter={key}>\n", "\n</parameter>\n", null="None"), "</function>"
            ),
            "<tool_call>\n",
            "\n</tool_call>",
            separator="\n</tool_call>\n<tool_call>\n",
        ),
        # These models sometimes fall back on the JSON of their forerunners.
        Section(CallSyntax("", EnvelopeBody()), "<tool_call>", "</tool_call>", required=True),
    ),
    ends=(CHATML_END,),
)

GLM = Format(
    name="glm",
    models="GLM 4.5 to 5",
    reasoning=(THINK,),
    calls=(
        Section(
            CallSyntax(
                "<tool_call>{name}", TagsBody("<arg_key>{key}</arg_key><arg_value>", "</arg_value>"), "</tool_call>"
            )
        ),
        Section(
            CallSyntax(
                "<tool_call>{name}\n",
                TagsBody("<arg_key>{key}</arg_key>\n<arg_value>", "</arg_value>\n"),
                "</tool_call>",
            ),
            separator="\n",
        ),
    ),
    ends=("<|observation|>", "<|user|>"),
)

MINIMAX = Format(
    name="minimax",
    models="MiniMax M2",
    reasoning=(THINK_ON_OWN_LINES,),
    calls=(
        Section(
            CallSyntax('<invoke name="{name}">\n', TagsBody('<parameter name="{key}">', "</parameter>\n"), "</invoke>"),
            "<minimax:tool_call>\n",
            "\n</minimax:tool_call>",
            separator="\n",
        ),
    ),
    ends=("[e~[",),
)


def _dsml(wrapper: str, space: str = "") -> Section:
    tag = f"｜DSML｜{space}"
    parameter = f'<{tag}parameter name="{{key}}"'
    body = TagsBody(f'{parameter} string="{{type}}">', f"</{tag}parameter>\n", variants=(f"{parameter}>",))
    invoke = f'<{tag}invoke name="{{name}}"'
    call = CallSyntax(
        f"{invoke}>\n",
        replace(body, string_type="true", other_type="false"),
        f"</{tag}invoke>",
        variants=(f"{invoke}/>",),
    )
    return Section(call, f"\n\n<{tag}{wrapper}>\n", f"\n</{tag}{wrapper}>", separator="\n")


DEEPSEEK_DSML = Format(
    name="deepseek-dsml",
    models="DeepSeek V3.2, V4 and V4.1",
    reasoning=(THINK,),
    calls=(_dsml("tool_calls"), _dsml("function_calls"), _dsml("calls", space=" ")),
    ends=(DEEPSEEK_END,),
    schema_prompt="## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n{schema}",
)

KIMI_K3 = Format(
    name="kimi-k3",
    models="Kimi K3",
    reasoning=(Between("<|open|>think<|sep|>", "<|close|>think<|sep|>"),),
    answer=Between("<|open|>response<|sep|>", "<|close|>response<|sep|>"),
    always_answers=True,
    first_index=1,
    calls=(
        Section(
            CallSyntax(
                '<|open|>call tool="{name}" index="{index}"<|sep|>',
                TagsBody(
                    '<|open|>argument key="{key}" type="{type}"<|sep|>',
                    "<|close|>argument<|sep|>",
                    variants=('<|open|>argument key="{key}"<|sep|>',),
                ),
                "<|close|>call<|sep|>",
                variants=('<|open|>call tool="{name}"<|sep|>',),
            ),
            "<|open|>tools<|sep|>",
            "<|close|>tools<|sep|>",
        ),
    ),
    ends=("<|close|>message<|sep|>", "<|end_of_msg|>"),
)
