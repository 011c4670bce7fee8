"""Decides which of a step's sampled tokens are kept. The rule is the same for every drafter, and for no draft.

Each row is sampled from the model as if there were no draft, and is kept only if the rows before it sampled the draft's
own tokens. So a draft changes how many tokens a step gives, and never which. Nothing after a stop is kept.
"""

from engine_adapter.errors import EngineError
from engine_adapter.local.cache.pages import Ids
from engine_adapter.local.constraints.guide import GrammarError
from engine_adapter.local.sampler import INVALID_LOGITS, SampledToken, SampleRow
from engine_adapter.local.sequence import Sequence, SequenceUpdate

OVERFLOW_MESSAGE = "The model's logits are not numbers. If it runs in float16, try --dtype bfloat16 or float32."


class Verification:
    """One sequence's rows in one step: a row for each drafted token, and a bonus row for the token after the draft."""

    def __init__(self, sequence: Sequence, draft: Ids) -> None:
        self._sequence, self._draft, self._update = sequence, draft, SequenceUpdate(sequence)
        self._masks: list[int] = []
        try:
            self._masks = sequence.guide.masks(draft) if sequence.guide else []
        except GrammarError as error:
            self._fail(str(error))
        # Rows past a token that the constraint forbids get no mask: they cannot be reached.
        masks = self._masks + [None] * (len(draft) + 1 - len(self._masks))
        self.rows = [SampleRow(sequence, draft[:index], mask) for index, mask in enumerate(masks)]

    def accept(self, sampled: list[SampledToken]) -> SequenceUpdate:
        """Append the accepted tokens to the sequence."""
        try:
            for index, result in enumerate(sampled):
                if self._update.finish or not self._accept_row(index, result):
                    break
        except GrammarError as error:
            self._fail(str(error))
        return self._update

    def _accept_row(self, index: int, result: SampledToken) -> bool:
        """Append one row's token. Return whether the next row is still valid, as it is if this token was drafted."""
        sequence, guide, update = self._sequence, self._sequence.guide, self._update
        if result.token == INVALID_LOGITS:
            update.finish, update.error = "error", EngineError(500, OVERFLOW_MESSAGE)
            return False
        if guide and not self._masks[index] >> result.token & 1:
            raise GrammarError("it allows no token that the model can give")
        sequence.tokens.append(result.token)
        update.tokens.append(result.token)
        if result.logprobs:
            update.logprobs.append(result.logprobs)
        if result.token in sequence.params.stop_ids:
            update.finish = "stop"
        elif sequence.remaining == 0:
            update.finish = "length"
        elif guide:
            stop_was_masked = guide.reasoning and result.unmasked_best in sequence.params.stop_ids
            guide.advance(result.token)
            if stop_was_masked and guide.reasoning and not guide.closing:
                guide.count_masked_stop()
                if guide.closing:
                    return False  # The later rows' masks were made before the reasoning had to close.
        return index < len(self._draft) and result.token == self._draft[index]

    def _fail(self, cause: str) -> None:
        self._update.finish = "error"
        self._update.error = EngineError(400, f"The constraint cannot be followed: {cause}", param="constraint")
