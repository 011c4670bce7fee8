"""Whether a turn needs a further generation, and what for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from parsers import Call
from proxy.turns.policy import Policy

MOST_FORCED_CALLS = 2


@dataclass(frozen=True)
class Retry:
    """A further generation. It goes on from as much of the model's own output as stands, with reasoning closed."""

    goal: Literal["resume", "json", "grammar", "prose", "call", "repair"]
    """`resume` leaves the model free, `json` binds the output schema, and `grammar` the client's own. `prose` cannot
    begin as a call does. `call` forces a first call, and `repair` writes one call again."""
    cause: str
    """For the metrics."""
    tool: str | None = None
    """The only tool to offer."""
    start: int = 0
    """For a repair: where the call's run began in the output."""
    earlier: Sequence[Call] = ()
    """For a repair: the sound calls before it in that run."""
    fallback: Call | None = None
    """For a repair: the call as first written, if that is better than none."""
    is_second_try: bool = False
    is_constrained: bool = True

    @property
    def forces_a_call(self) -> bool:
        return self.goal in ("call", "repair")

    def closer(self, text: str) -> str:
        """A server binds a schema right after the marker that ends reasoning, and we want the answer that it gives."""
        return text.rstrip() if self.goal in ("json", "grammar") else text


@dataclass(frozen=True)
class Progress:
    """Where a turn stands after a generation."""

    retries: Sequence[Retry]
    repair: Retry | None
    """For the first bad call that still waits for one."""
    has_called: bool
    """A call was delivered, or the model wrote one of its own accord that had to be refused."""
    last_refused: str | None
    """The tool of the latest call that was refused."""
    has_spoken: bool
    in_reasoning: bool
    over_budget: bool
    lacks_json: bool
    lacks_prose: bool
    lacks_grammar: bool = False
    """The model has reasoned freely, and the client's own grammar is still to bind the rest."""


def next_retry(policy: Policy, progress: Progress) -> Retry | None:
    tried = [retry.goal for retry in progress.retries]
    if progress.repair or progress.has_called:
        return progress.repair
    if progress.lacks_grammar:
        return Retry("grammar", "structured_output")
    if policy.required:
        if tried.count("call") >= MOST_FORCED_CALLS:
            return None
        cause = "reasoning_budget" if progress.over_budget else "missing_call"
        # The first try leaves the choice of tool to the model.
        return Retry("call", cause, progress.last_refused if tried else None, is_second_try=bool(tried))
    # After an answer, reasoning that merely trails off leaves nothing to wait for.
    if progress.in_reasoning and not tried and (progress.over_budget or not progress.has_spoken):
        cause = "reasoning_budget" if progress.over_budget else "unclosed_reasoning"
        return Retry("json" if policy.takes_only_json else "resume", cause)
    if progress.lacks_json and "json" not in tried:
        return Retry("json", "structured_output")
    if progress.lacks_prose and "prose" not in tried:
        return Retry("prose", "forbidden_call")
    return None
