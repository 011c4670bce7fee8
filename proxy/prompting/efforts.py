"""Passing a reasoning effort to a template in terms that the template knows.

An effort that the template takes is passed as it is. Any other becomes the nearest one that it takes. We find out which
those are by rendering a probe with each.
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
"""What some templates call the variable `reasoning_effort`."""
_OTHER_WORD_FOR_NONE = "no_think"


@dataclass(frozen=True)
class Effort:
    """What to send to a template for one effort."""

    level: str | None
    """The value of `reasoning_effort`, or None to leave it out."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """Further template variables, for a template that does not read `reasoning_effort`."""

    def template_variables(self, defaults: Mapping[str, Any]) -> Json:
        """The operator's default variables, overridden by what this effort sets or implies."""
        implied = Conversation((), reasoning_effort=self.level).variables
        return {**{name: implied.get(name, value) for name, value in defaults.items()}, **self.variables}


async def probe_efforts(
    renderer: Renderer, declared: Collection[str], defaults: Mapping[str, Any], headers: Headers
) -> dict[str, Effort]:
    """What to send for each effort that a client may ask for.

    `declared` are the levels that the format defines, if any. They matter for a template that prints any word that it
    is given.
    """

    async def prompt(effort: Effort) -> EncodedPrompt | None:
        asked = Conversation(
            PROBES["question"], template_kwargs=effort.template_variables(defaults), reasoning_effort=effort.level
        )
        return await unless_refused(renderer.render(asked, headers))

    async def taken(efforts: Mapping[str, Effort]) -> dict[str, EncodedPrompt]:
        """The prompt for each of these efforts that the template does not refuse."""
        prompts = await asyncio.gather(*map(prompt, efforts.values()))
        return {level: prompt for level, prompt in zip(efforts, prompts, strict=True) if prompt}

    efforts = {level: Effort(level) for level in _LEVELS if level in declared or not declared}
    prompts = await taken(efforts)
    if not prompts:
        return dict.fromkeys(("none", *_LEVELS), Effort(None))
    is_renamed = False
    # If every level gives the same prompt, the template may read the effort under another name.
    if len({tuple(each) for each in prompts.values()}) == 1:
        renamed = {level: Effort(level, dict.fromkeys(_OTHER_NAMES, level)) for level in efforts}
        samples = await taken({level: renamed[level] for level in renamed if level in ("low", "high")})
        if is_renamed := any(sample != prompts.get(level) for level, sample in samples.items()):
            efforts, prompts = renamed, await taken(renamed)
    nearest = {level: efforts[_nearest(level, prompts)] for level in _LEVELS}

    # For `none`, try the word itself, then switching thinking off, and last the effort `low`.
    takes_none = await prompt(Effort("none")) is not None
    if takes_none and not is_renamed and ("none" in declared or not declared):
        return nearest | {"none": Effort("none")}
    off: Json = thinking_variables(False)
    # A template that accepted `none` without knowing it would accept any word, so it is not tried with another.
    for variables in [off] if takes_none else [off, off | {"reasoning_effort": _OTHER_WORD_FOR_NONE}]:
        if await prompt(Effort(None, variables)) not in (None, *prompts.values()):
            return nearest | {"none": Effort(None, variables)}
    return nearest | {"none": nearest["low"]}


def _nearest(level: str, known: Collection[str]) -> str:
    """Of two levels that are equally near, take the higher: a client that names an effort should get no less."""
    return min(known, key=lambda other: (abs(_LEVELS.index(other) - _LEVELS.index(level)), -_LEVELS.index(other)))
