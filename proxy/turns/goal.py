"""What a further generation is for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from parsers.events import Call
from parsers.writing.layout import WrittenCall
from proxy.json_text import loads_utf8
from proxy.prompting.shield import Shield, shield_json


@dataclass(frozen=True)
class Goal:
    kind: Literal["call", "repair", "answer", "words"]
    """`repair` writes one call again. `answer` closes reasoning, and then leaves the model to the request's rules.
    `words` is an answer that cannot begin as a call does, which takes an engine with a constraint."""
    name: str | None = None
    start: int = 0
    """For a repair: where the call's run began in the output, and the sound calls before it there."""
    earlier: Sequence[Call] = ()
    second_try: bool = False

    @property
    def forces_a_call(self) -> bool:
        return self.kind in ("call", "repair")

    def written(self, shield: Shield) -> list[WrittenCall]:
        return [(shield(call.name), shield_json(loads_utf8(call.arguments), shield)) for call in self.earlier]
