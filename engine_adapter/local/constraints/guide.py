"""A constraint at work on one sequence: free reasoning, then a grammar.

While the model reasons, only the stop ids are masked. The grammar takes over at exactly the token after a closer, and
holds no token of the reasoning or of its opener. A mask is an int with one bit for each allowed id.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Literal, NamedTuple

from llguidance import LLMatcher

from engine_adapter.contract import Constraint
from engine_adapter.local.constraints.vocabulary import ModelVocabulary

MAX_MASKED_STOPS = 3
"""Reasoning is closed for a model whose likeliest token has been a masked stop id this many times."""


class GrammarError(Exception):
    """The grammar cannot be compiled, or cannot go on."""


class GuideState(NamedTuple):
    """Where a guide stands. It is immutable, so a guide can look ahead through a draft and then go back."""

    phase: Literal["undecided", "reasoning", "grammar"]
    recent: tuple[int, ...] = ()
    """The last tokens, as far as they may be the start of an opener or closer."""
    spent: int = 0
    """How many tokens of reasoning there have been."""
    masked_stops: int = 0
    matcher_tokens: int = 0
    """How many tokens the matcher has consumed."""


class Guide:
    """Follows one sequence through its constraint, and says which tokens may come next."""

    def __init__(
        self, constraint: Constraint, matcher: LLMatcher, vocabulary: ModelVocabulary, stop_ids: Collection[int]
    ) -> None:
        self._matcher, self._budget = matcher, constraint.budget
        self._openers = [tuple(opener) for opener in constraint.openers]
        self._closers = [tuple(closer) for closer in constraint.closers]
        self._longest_closer = max(map(len, self._closers), default=0)
        self._all_ids = (1 << vocabulary.size) - 1
        self._stops = _bits(stop_ids)
        self._while_reasoning = self._all_ids & ~self._stops
        # Inside a grammar, a stop id is allowed only if it is an added token, which the grammar must name. An ordinary
        # token that is a stop id is masked until the grammar may end.
        self._inside_grammar = self._all_ids & ~_bits(set(stop_ids) - vocabulary.added)
        self._state = GuideState(constraint.phase)

    @property
    def reasoning(self) -> bool:
        return self._state.phase == "reasoning"

    @property
    def before_grammar(self) -> bool:
        """Whether the model is reasoning or may yet start to, so that masked stop ids are counted."""
        return self._state.phase != "grammar"

    @property
    def closing(self) -> bool:
        """Whether the mask now forces the closer, because the budget is spent or the model keeps trying to stop."""
        spent = self._budget is not None and self._state.spent >= self._budget
        return self.reasoning and (spent or self._state.masked_stops >= MAX_MASKED_STOPS)

    def forced(self) -> list[int]:
        """The next tokens, for as long as the constraint leaves no choice."""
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
        """Move past one accepted token."""
        state = self._state
        recent = (*state.recent, token)
        if state.phase == "reasoning":
            if any(recent[-len(closer) :] == closer for closer in self._closers):
                self._state = GuideState("grammar")
            else:
                self._state = state._replace(recent=recent[-self._longest_closer :], spent=state.spent + 1)
        elif state.phase == "undecided" and recent in self._openers:
            self._state = GuideState("reasoning")
        elif state.phase == "undecided" and self._next_of_openers(recent):
            self._state = state._replace(recent=recent)
        else:
            self._feed(recent)

    def count_masked_stop(self) -> None:
        self._state = self._state._replace(masked_stops=self._state.masked_stops + 1)

    def _mask(self) -> int:
        state = self._state
        if state.phase == "reasoning":
            return 1 << self._rest_of_closer()[0] if self.closing else self._while_reasoning
        if state.phase == "grammar":
            return self._grammar_mask()
        # While undecided, the tokens so far may go on as an opener, or as the start of the grammar.
        mask = _bits(self._next_of_openers(state.recent))
        if self._matcher.validate_tokens(list(state.recent)) == len(state.recent):
            self._feed(state.recent)
            mask |= self._grammar_mask()
            self._rewind(state)
        return mask

    def _grammar_mask(self) -> int:
        mask = int.from_bytes(self._matcher.compute_bitmask(), "little") & self._inside_grammar
        self._raise_on_error()
        return mask | self._stops if self._matcher.is_accepting() else mask

    def _next_of_openers(self, start: tuple[int, ...]) -> list[int]:
        """The next token of each opener that begins with `start`."""
        return [opener[len(start)] for opener in self._openers if opener[: len(start)] == start]

    def _rest_of_closer(self) -> tuple[int, ...]:
        """The tokens of the first closer that are still to be written."""
        closer, recent = self._closers[0], self._state.recent
        written = max((n for n in range(1, len(closer)) if recent[-n:] == closer[:n]), default=0)
        return closer[written:]

    def _feed(self, tokens: tuple[int, ...]) -> None:
        if tokens:
            self._matcher.consume_tokens(list(tokens))
            self._raise_on_error()
        self._state = GuideState("grammar", matcher_tokens=self._state.matcher_tokens + len(tokens))

    def _rewind(self, state: GuideState) -> None:
        if self._state.matcher_tokens > state.matcher_tokens:
            self._matcher.rollback(self._state.matcher_tokens - state.matcher_tokens)
            self._raise_on_error()
        self._state = state

    def _raise_on_error(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(self._matcher.get_error())


def _bits(ids: Iterable[int]) -> int:
    return sum(1 << token for token in set(ids))
