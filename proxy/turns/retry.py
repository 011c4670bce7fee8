"""Whether a turn needs another generation, and what for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from parsers import Call
from proxy.turns.policy import Policy

MAX_FORCED_CALLS = 2


@dataclass(frozen=True)
class Retry:
    """A generation after the first. It continues from the part of the output that is kept, with reasoning closed."""

    goal: Literal["call", "repair", "resume", "json", "grammar", "prose"]
    """What the generation is to write.

    call: a required call that the model did not make.
    repair: one bad call, again.
    resume: whatever the model likes.
    json: the answer, under the output schema.
    grammar: the answer, under the client's own grammar.
    prose: anything that does not begin as a call does.
    """
    cause: str
    """Its label in `tokensieve_recoveries_total`."""
    tool: str | None = None
    """The only tool to offer. None offers all that are permitted."""
    start: int = 0
    """For a repair: the offset in the output at which the section with the bad call began."""
    earlier: Sequence[Call] = ()
    """For a repair: the valid calls before the bad one in that section."""
    fallback: Call | None = None
    """For a repair: the call as first written, if that is better than none."""
    follows_a_failed_force: bool = False
    is_constrained: bool = True
    """False once the server has refused our schema or grammar."""

    @property
    def forces_a_call(self) -> bool:
        return self.goal in ("call", "repair")

    def trim_closer(self, closer: str) -> str:
        """Directly, a server applies a schema right after the marker that ends reasoning. So no whitespace follows."""
        return closer.rstrip() if self.goal in ("json", "grammar") else closer


@dataclass(frozen=True)
class Progress:
    """Where a turn stands after a generation."""

    retries: Sequence[Retry]
    repair: Retry | None
    """The retry for the next bad call, if one is waiting."""
    attempted_a_call: bool
    """A call was delivered, or the model wrote one without being forced and we refused it."""
    last_refused_tool: str | None
    has_content: bool
    in_reasoning: bool
    over_budget: bool
    """The model has spent its reasoning budget."""
    lacks_json: bool
    """The answer does not fit the output schema, and none of it has been sent."""
    lacks_prose: bool
    """The model wrote only calls, and none is permitted."""
    lacks_grammar: bool = False
    """The model has reasoned freely, and has still to write its answer under the client's own grammar."""


def next_retry(policy: Policy, progress: Progress) -> Retry | None:
    tried = [retry.goal for retry in progress.retries]
    if progress.repair or progress.attempted_a_call:
        return progress.repair
    if progress.lacks_grammar:
        return Retry("grammar", "structured_output")
    if policy.required:
        if tried.count("call") >= MAX_FORCED_CALLS:
            return None
        cause = "reasoning_budget" if progress.over_budget else "missing_call"
        # The first time, the model chooses the tool. The second time, we offer only the tool of any refused call.
        return Retry("call", cause, progress.last_refused_tool if tried else None, follows_a_failed_force=bool(tried))
    # If the client has an answer already, reasoning that is left open after it needs no retry.
    if progress.in_reasoning and not tried and (progress.over_budget or not progress.has_content):
        cause = "reasoning_budget" if progress.over_budget else "unclosed_reasoning"
        return Retry("json" if policy.answers_only_in_json else "resume", cause)
    if progress.lacks_json and "json" not in tried:
        return Retry("json", "structured_output")
    if progress.lacks_prose and "prose" not in tried:
        return Retry("prose", "forbidden_call")
    return None
