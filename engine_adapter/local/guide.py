"""A constraint at work on one sequence: free reasoning, then a grammar.

While the model reasons, only the stop ids are masked. The grammar takes over at exactly the token after a closer, and
holds no token of the reasoning or of its opener. A mask is an int with one bit for each allowed id.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Literal, NamedTuple

from llguidance import LLMatcher

from engine_adapter.contract import Constraint
from engine_adapter.local.vocabulary import Vocabulary

PATIENCE = 3
"""Reasoning is closed for a model that has preferred a stop id this many times."""


class GrammarError(Exception):
    """The grammar cannot be compiled, or cannot go on."""


class State(NamedTuple):
    phase: Literal["undecided", "reasoning", "grammar"]
    recent: tuple[int, ...] = ()
    """The last tokens, as far as they may be the start of an opener or closer."""
    spent: int = 0
    stops: int = 0
    fed: int = 0
    """How many tokens the matcher holds."""


class Guide:
    def __init__(
        self, constraint: Constraint, matcher: LLMatcher, vocabulary: Vocabulary, stop_ids: Collection[int]
    ) -> None:
        self._matcher, self._budget = matcher, constraint.budget
        self._openers = [tuple(opener) for opener in constraint.openers]
        self._closers = [tuple(closer) for closer in constraint.closers]
        self._longest_closer = max(map(len, self._closers), default=0)
        self._everything = (1 << vocabulary.size) - 1
        self._stops = _bits(stop_ids)
        self._free = self._everything & ~self._stops
        # A grammar can name an added token that is a stop id. One that merely matches as text must wait for the end.
        self._unfinished = self._everything & ~_bits(set(stop_ids) - vocabulary.added)
        self._state = State(constraint.phase)

    @property
    def reasoning(self) -> bool:
        return self._state.phase == "reasoning"

    @property
    def watchful(self) -> bool:
        """Whether a wish to stop may still count."""
        return self._state.phase != "grammar"

    @property
    def closing(self) -> bool:
        """Whether the closer is being written for the model."""
        spent = self._budget is not None and self._state.spent >= self._budget
        return self.reasoning and (spent or self._state.stops >= PATIENCE)

    def forced(self) -> list[int]:
        """The next tokens, as far as there is no choice."""
        if self.closing:
            return list(self._rest_of_closer())
        return self._matcher.compute_ff_tokens() if self._state.phase == "grammar" else []

    def masks(self, draft: Sequence[int]) -> list[int]:
        """The mask for the next token, and for the one after each allowed token of `draft`. Changes no state."""
        start = self._state
        masks = [self._mask()]
        for token in draft:
            if not (masks[-1] & ~self._stops) >> token & 1:
                break
            self.advance(token)
            masks.append(self._mask())
        self._rewind(start)
        return masks

    def advance(self, token: int) -> None:
        state = self._state
        recent = (*state.recent, token)
        if state.phase == "reasoning":
            if any(recent[-len(closer) :] == closer for closer in self._closers):
                self._state = State("grammar")
            else:
                self._state = state._replace(recent=recent[-self._longest_closer :], spent=state.spent + 1)
        elif state.phase == "undecided" and recent in self._openers:
            self._state = State("reasoning")
        elif state.phase == "undecided" and self._next_of_openers(recent):
            self._state = state._replace(recent=recent)
        else:
            self._feed(recent)

    def note_wish_to_stop(self) -> None:
        self._state = self._state._replace(stops=self._state.stops + 1)

    def _mask(self) -> int:
        state = self._state
        if state.phase == "reasoning":
            return 1 << self._rest_of_closer()[0] if self.closing else self._free
        if state.phase == "grammar":
            return self._grammar_mask()
        mask = _bits(self._next_of_openers(state.recent))
        if self._matcher.validate_tokens(list(state.recent)) == len(state.recent):
            self._feed(state.recent)
            mask |= self._grammar_mask()
            self._rewind(state)
        return mask

    def _grammar_mask(self) -> int:
        mask = int.from_bytes(self._matcher.compute_bitmask(), "little") & self._unfinished
        self._check()
        return mask | self._stops if self._matcher.is_accepting() else mask

    def _next_of_openers(self, start: tuple[int, ...]) -> list[int]:
        return [opener[len(start)] for opener in self._openers if opener[: len(start)] == start]

    def _rest_of_closer(self) -> tuple[int, ...]:
        closer, recent = self._closers[0], self._state.recent
        return closer[max((n for n in range(1, len(closer)) if recent[-n:] == closer[:n]), default=0) :]

    def _feed(self, tokens: tuple[int, ...]) -> None:
        if tokens:
            self._matcher.consume_tokens(list(tokens))
            self._check()
        self._state = State("grammar", fed=self._state.fed + len(tokens))

    def _rewind(self, state: State) -> None:
        if self._state.fed > state.fed:
            self._matcher.rollback(self._state.fed - state.fed)
            self._check()
        self._state = state

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(self._matcher.get_error())


def _bits(ids: Iterable[int]) -> int:
    return sum(1 << token for token in set(ids))
