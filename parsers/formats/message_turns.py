"""Formats whose turns are messages, each with a header that says whether it is reasoning, the answer or a call."""

from parsers.declaration import CallSyntax, Format, JsonBody, Messages, Section, TagsBody

HARMONY = Format(
    name="harmony",
    models="gpt-oss",
    messages=Messages(
        start="<|start|>assistant",
        body="<|message|>",
        end="<|end|>",
        reasoning="<|channel|>analysis",
        answer="<|channel|>final",
        calls=(
            "<|channel|>commentary to=functions.{name} <|constrain|>json",
            " to=functions.{name}<|channel|>commentary <|constrain|>json",
            " to=functions.{name}<|channel|>commentary json",
        ),
        channel="<|channel|>",
        content_type="<|constrain|>",
        namespace="functions.",
    ),
    calls=(Section(CallSyntax("", JsonBody(), "<|call|>"), separator=None),),
    ends=("<|return|>", "<|call|>"),
    schema_prompt="# Response Formats\n\n## {name}\n\n{schema}",
    efforts=("low", "medium", "high"),
)

ONYX = Format(
    name="onyx",
    models="Muse Spark",
    messages=Messages(
        start="<|start|>assistant",
        body="<|message|>",
        end="<|eom|>",
        reasoning=" to=self",
        answer=" to=user",
        calls=(" to={name}",),
    ),
    calls=(
        Section(
            CallSyntax(
                '<atem:invoke name="{name}">\n',
                TagsBody('<atem:parameter name="{key}">', "</atem:parameter>\n"),
                "</atem:invoke>",
            ),
            "<atem:function_calls>\n",
            "\n</atem:function_calls>",
        ),
    ),
    ends=("<|eot|>",),
)
