"""Asking a template for an effort of reasoning in words that it knows.

An effort that it takes is passed as it is. Any other becomes the nearest that it takes, as rendering each one shows.
"""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from engine_adapter import Conversation, Headers, Json, thinking_variables
from parsers import PROBES
from proxy.prompting.codec import EncodedPrompt
from proxy.prompting.renderers import Renderer, unless_refused

_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_OTHER_NAMES = ("reasoning_strength", "thinking_effort")
"""Of the variable `reasoning_effort`."""
_OTHER_WORD_FOR_NONE = "no_think"


@dataclass(frozen=True)
class Effort:
    level: str | None
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For a template that does not read the level as servers pass it."""

    def over(self, defaults: Mapping[str, Any]) -> Json:
        """The template's variables. What a request asks for comes before the operator's defaults."""
        implied = Conversation((), reasoning_effort=self.level).variables
        return {**{name: implied.get(name, value) for name, value in defaults.items()}, **self.variables}


async def study_efforts(
    renderer: Renderer, declared: Collection[str], defaults: Mapping[str, Any], headers: Headers
) -> dict[str, Effort]:
    """What to send for each effort. `declared` are the format's, for templates that print any word."""

    async def prompt(effort: Effort) -> EncodedPrompt | None:
        asked = Conversation(PROBES["question"], template_kwargs=effort.over(defaults), reasoning_effort=effort.level)
        return await unless_refused(renderer.render(asked, headers))

    async def taken(efforts: Mapping[str, Effort]) -> dict[str, EncodedPrompt]:
        prompts = await asyncio.gather(*map(prompt, efforts.values()))
        return {level: prompt for level, prompt in zip(efforts, prompts, strict=True) if prompt}

    efforts = {level: Effort(level) for level in _LEVELS if level in declared or not declared}
    prompts = await taken(efforts)
    if not prompts:
        return dict.fromkeys(("none", *_LEVELS), Effort(None))
    is_renamed = False
    if len({tuple(each) for each in prompts.values()}) == 1:
        renamed = {level: Effort(level, dict.fromkeys(_OTHER_NAMES, level)) for level in efforts}
        samples = await taken({level: renamed[level] for level in renamed if level in ("low", "high")})
        if is_renamed := any(sample != prompts.get(level) for level, sample in samples.items()):
            efforts, prompts = renamed, await taken(renamed)
    nearest = {level: efforts[_nearest(level, prompts)] for level in _LEVELS}

    takes_none = await prompt(Effort("none")) is not None
    if takes_none and not is_renamed and ("none" in declared or not declared):
        return nearest | {"none": Effort("none")}
    off: Json = thinking_variables(False)
    # A template that takes `none` without knowing it would print another word just as blindly.
    for variables in [off] if takes_none else [off, off | {"reasoning_effort": _OTHER_WORD_FOR_NONE}]:
        if await prompt(Effort(None, variables)) not in (None, *prompts.values()):
            return nearest | {"none": Effort(None, variables)}
    return nearest | {"none": nearest["low"]}


def _nearest(level: str, known: Collection[str]) -> str:
    """Of two that are as near, the higher: a client that names an effort should get no less."""
    return min(known, key=lambda other: (abs(_LEVELS.index(other) - _LEVELS.index(level)), -_LEVELS.index(other)))
