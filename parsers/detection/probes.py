"""Probes: sample conversations whose rendering shows what a template does.

Every piece of a probe is a word found nowhere else, so that it can be looked for in the rendered prompt.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, Literal

from parsers.detection.template import TemplateRefusal, render_template
from parsers.schema.walk import Json

RenderedProbes = Mapping[str, str]
"""Each probe's prompt, by the probe's name. A probe that the template refuses is absent."""

PROBE_QUESTION = "ProbeQuestion"
PROBE_ANSWER = "ProbeAnswer"
PROBE_THOUGHT = "ProbeThought"
PROBE_DESCRIPTION = "ProbeDescription"
TEXT_DESCRIPTION = "ProbeParameter"
FOLLOW_UP = "ProbeFollowUp"
RESULT = "ProbeResult"
RULE, SECOND_RULE = "ProbeRule", "ProbeOtherRule"
"""The texts of system messages."""
FIRST_PART, SECOND_PART = "ProbeFirstPart", "ProbeSecondPart"
THINK_TAGS = ("<think>", "</think>")
NAMES = ("probe_alpha", "probe_beta")
IDS = ("probeid0a", "probeid0b")
TEXT_KEY, TEXT = "key_one", "ProbeText"
NUMBER_KEY, NUMBER = "key_two", 7042
MARKUP = "Probe<Markup>"
ARGUMENTS = {TEXT_KEY: TEXT, NUMBER_KEY: NUMBER}
MARKUP_ARGUMENTS = {**ARGUMENTS, TEXT_KEY: MARKUP}
LIST_KEY = "key_zed"
NESTED_ARGUMENTS = {**ARGUMENTS, LIST_KEY: [{"inner": ["ProbeItem", 3]}, True]}

PARAMETERS: Json = {
    "type": "object",
    "properties": {
        TEXT_KEY: {"type": "string", "description": TEXT_DESCRIPTION},
        NUMBER_KEY: {"type": "integer", "description": "A number."},
    },
    "required": [TEXT_KEY],
}
PROBE_TOOLS = [
    {"type": "function", "function": {"name": name, "description": PROBE_DESCRIPTION, "parameters": PARAMETERS}}
    for name in NAMES
]
KEYWORD_PARAMETERS = {
    name: f"Probe{name.title()}Parameter"
    for name in ("type", "description", "properties", "required", "nullable", "items", "enum", "default", "title")
}
"""Parameters that have the names of schema keywords, each with its description. Some templates skip those."""
_KEYWORD_PROPERTIES = {name: {"type": "string", "description": word} for name, word in KEYWORD_PARAMETERS.items()}
_OWN_TOOLS: dict[str, Json] = {
    "bare tool": {"name": NAMES[0]},
    "keyword parameters": {
        "name": NAMES[0],
        "description": PROBE_DESCRIPTION,
        "parameters": PARAMETERS | {"properties": PARAMETERS["properties"] | _KEYWORD_PROPERTIES},
    },
}


def tools_of_probe(probe: str) -> Sequence[Json]:
    return [{"type": "function", "function": _OWN_TOOLS[probe]}] if probe in _OWN_TOOLS else PROBE_TOOLS


_ON, _OFF = (dict.fromkeys(("enable_thinking", "thinking"), is_on) for is_on in (True, False))
PROBE_VARIABLES: dict[str, Json] = {
    "thinking on": _ON,
    "thinking off": _OFF,
    "low effort": {"reasoning_effort": "low"},
    "medium effort": {"reasoning_effort": "medium"},
}
"""The template variables of the probes that ask the question again. They may bring out more markers."""


def _message(role: str, content: str | list[Json]) -> Json:
    return {"role": role, "content": content}


def _tool_turn(count: int = 1, arguments: Json = ARGUMENTS, **fields: str) -> list[Json]:
    """A question, an assistant message with `count` calls, and their results."""
    pairs = list(zip(IDS, NAMES, strict=True))[:count]
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for id, name in pairs
    ]
    results = [{**_message("tool", RESULT), "tool_call_id": id, "name": name} for id, name in pairs]
    return [_message("user", PROBE_QUESTION), {**_message("assistant", ""), "tool_calls": calls, **fields}, *results]


_CHAT = [_message("user", PROBE_QUESTION), _message("assistant", PROBE_ANSWER), _message("user", FOLLOW_UP)]
_INLINE_THOUGHT = _message("assistant", PROBE_THOUGHT.join(THINK_TAGS) + PROBE_ANSWER)
_PARTS = [{"type": "text", "text": word} for word in (FIRST_PART, SECOND_PART)]
_STRAY_RESULT = {**_message("tool", RESULT), "tool_call_id": "stray"}

PROBES: dict[str, list[Json]] = {
    "question": _CHAT[:1],
    "answer": _CHAT,
    "call": _tool_turn(),
    "two calls": _tool_turn(2),
    "markup": _tool_turn(arguments=MARKUP_ARGUMENTS),
    "null": _tool_turn(arguments={**ARGUMENTS, TEXT_KEY: None}),
    "nested": _tool_turn(arguments=NESTED_ARGUMENTS),
    "last thought": [_CHAT[0], {**_CHAT[1], "reasoning_content": PROBE_THOUGHT}],
    "inline thought": [_CHAT[0], _INLINE_THOUGHT],
    "past inline thought": [_CHAT[0], _INLINE_THOUGHT, _CHAT[2]],
    "thought": _tool_turn(reasoning_content=PROBE_THOUGHT),
    "thought and answer": _tool_turn(reasoning_content=PROBE_THOUGHT, content=PROBE_ANSWER),
    "system": [_message("system", RULE), *_CHAT[:1]],
    "no question": [_message("system", RULE)],
    "system and result": [_message("system", RULE), *_tool_turn()],
    "call and answer": _tool_turn(content=PROBE_ANSWER),
    "two systems": [_message("system", RULE), _message("system", SECOND_RULE), _CHAT[0]],
    "system after question": [*_CHAT, _message("system", RULE)],
    "system after answer": [*_CHAT[:2], _message("system", RULE), _CHAT[2]],
    "system after result": [*_tool_turn(), _message("system", RULE)],
    "two questions": [_CHAT[0], _CHAT[2]],
    "question after result": [*_tool_turn(), _CHAT[2]],
    "answer first": _CHAT[1:],
    "empty answer": [_CHAT[0], _message("assistant", ""), _CHAT[2]],
    "stray results": [_STRAY_RESULT, _CHAT[0], _STRAY_RESULT, _CHAT[1], _STRAY_RESULT],
    "parts": [_message("user", _PARTS)],
    "result in parts": [*_tool_turn()[:-1], _tool_turn()[-1] | {"content": _PARTS}],
    **dict.fromkeys([*_OWN_TOOLS, *PROBE_VARIABLES], _CHAT[:1]),
}


def with_reasoning(message: Json) -> Json:
    """Give an assistant message empty reasoning, for a template that refuses one without that field."""
    return {"reasoning_content": "", **message} if message["role"] == "assistant" else message


@dataclass(frozen=True)
class MessageStyle:
    """How a Jinja template wants OpenAI's messages. A server that renders for us sees to this itself."""

    arguments_as_text: bool = False
    """Arguments stay JSON text, and are not decoded into an object."""
    null_content: bool = False
    """Calls are rendered only from a message whose content is null."""
    thinking_part: bool = False
    """Reasoning is read from a content part, not from a key."""
    needs_reasoning: bool = False
    """Every assistant message must have a field for reasoning."""
    tools: Literal["wrapped", "flat", "functions"] = "wrapped"
    """Whether tools are given as OpenAI sends them, as bare functions, or as JSON text in the variable `functions`."""

    def render(
        self,
        source: str,
        messages: Sequence[Json],
        tools: Sequence[Json] | None,
        variables: Mapping[str, Any],
        add_generation_prompt: bool = True,
        cancellation_point: Callable[[], None] = lambda: None,
    ) -> str:
        if tools and self.tools != "wrapped":
            tools = [tool["function"] for tool in tools]
        if self.tools == "functions":
            # Such templates are older than `strftime_now` too, and are told the date.
            listing = json.dumps(tools or [], indent=4, ensure_ascii=False)
            variables = {"datetime": f"{date.today():%b %d %Y}", "functions": listing, **variables}
        messages = list(map(self.apply, messages))
        return render_template(source, messages, tools, variables, add_generation_prompt, cancellation_point)

    def apply(self, message: Json) -> Json:
        """Rewrite one message in this style."""
        message = dict(with_reasoning(message) if self.needs_reasoning else message)
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [call if self.arguments_as_text else _decoded(call) for call in calls]
            if self.null_content:
                message["content"] = None
        if reasoning := message.get("reasoning_content"):
            if self.thinking_part:
                text = [{"type": "text", "text": message["content"]}] if message["content"] else []
                message["content"] = [{"type": "thinking", "thinking": reasoning}, *text]
            else:
                message |= dict.fromkeys(("reasoning", "thinking", "tool_plan"), reasoning)
        return message


def _decoded(call: Json) -> Json:
    return {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}


def probe_template(source: str, variables: Mapping[str, Any]) -> tuple[MessageStyle, RenderedProbes]:
    """Find the style that a template wants, and render every probe in it."""

    def render(probe: str, style: MessageStyle, **more: str) -> str:
        with suppress(TemplateRefusal):
            return style.render(
                source, PROBES[probe], tools_of_probe(probe), {**variables, **PROBE_VARIABLES.get(probe, {}), **more}
            )
        return ""

    def call_score(style: MessageStyle) -> int:
        """How well the template renders a call in this style. The highest score is the best."""
        text = render("call", style)
        if TEXT not in text:
            return 0
        score = 3
        if repr(ARGUMENTS) in text:
            score -= 1  # The template wanted text, and has printed an object as Python does.
        if f'\\"{TEXT}' in text:
            score -= 2  # The template wanted an object, and has escaped our text.
        return score

    listings = [MessageStyle(), MessageStyle(tools="flat")]
    # If the tools show even with `functions` empty, the template reads `tools`, and `functions` means something else.
    if PROBE_DESCRIPTION not in render("question", MessageStyle(tools="functions"), functions=""):
        listings.append(MessageStyle(tools="functions"))
    style = next((each for each in listings if PROBE_DESCRIPTION in render("question", each)), MessageStyle())
    if not render("answer", style) and render("answer", replace(style, needs_reasoning=True)):
        style = replace(style, needs_reasoning=True)
    candidates = [(as_text, null) for null in (False, True) for as_text in (False, True)]
    style = max(
        (replace(style, arguments_as_text=text, null_content=null) for text, null in candidates), key=call_score
    )
    with_part = replace(style, thinking_part=True)
    if PROBE_THOUGHT not in render("thought", style):
        text = render("thought", with_part)
        if PROBE_THOUGHT in text and not any(f"{quote}thinking{quote}" in text for quote in "'\""):
            style = with_part
    return style, {name: text for name in PROBES if (text := render(name, style))}
