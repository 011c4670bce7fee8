"""Putting a past turn's reasoning where the template reads it.

Some clients send reasoning back inside the content, in think tags. That one pair of tags counts as markers. What is
between and after them is shielded like any other text.
"""

import re

from engine_adapter import Json
from parsers import THINK_TAGS, Format, TemplateTraits
from proxy.prompting.shield import Shield, shield_json

_OPENER, _CLOSER = THINK_TAGS
_OPENING = re.compile(rf"\s*{_OPENER}")


def content_and_reasoning(
    content: str | list[Json],
    reasoning: str | None,
    traits: TemplateTraits,
    shield: Shield,
    *,
    is_open: bool,
    has_calls: bool,
) -> Json:
    """An assistant message's `content` and `reasoning_content`, shielded.

    A message that `is_open` is one for the model to continue, so it may stop inside its reasoning.
    """
    apart = {"reasoning_content": shield(reasoning)} if reasoning else {}
    if isinstance(content, str) and (opening := _OPENING.match(content)):
        thought, closer, answer = content[opening.end() :].partition(_CLOSER)
        if traits.thinks_in_tags and (closer or is_open):
            fields = {"content": opening[0] + shield(thought) + closer + shield(answer)}
            return fields if traits.thought_in_content else fields | apart
        # The model has other markers than these tags. Beside a call, the template can show the reasoning in those.
        if closer and has_calls and traits.shows_thought and not reasoning:
            return {"content": shield(answer.lstrip("\n")), "reasoning_content": shield(thought.strip())}
    return {"content": shield_json(content, shield), **apart}


def reasoning_into_content(message: Json, format: Format) -> Json:
    """Move the reasoning into the content, in the model's own markers, for a template with no field for it."""
    if not (message.get("reasoning_content") and isinstance(message["content"], str)):
        return message
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    span = format.reasoning[0]
    return rest | {"content": span.opener + message["reasoning_content"].strip("\n") + span.closer + message["content"]}
