"""Which of a step's tokens stand. It is the same rule for every drafter, and for no draft at all.

Each row is sampled from the model as if there were no draft, and counts only if the rows before it sampled the draft's
own tokens. So a draft changes how many tokens a step gives, and never which. Nothing after the end is kept.
"""

from engine_adapter.errors import EngineError
from engine_adapter.local.guide import GrammarError
from engine_adapter.local.pages import Ids
from engine_adapter.local.sampler import BROKEN, Pick, Row
from engine_adapter.local.sequence import Sequence, Update

OVERFLOW = "The model's logits are not numbers. If it runs in float16, try --dtype bfloat16 or float32."


class Verification:
    """One sequence's rows in one step: a row for each drafted token, and a bonus row."""

    def __init__(self, sequence: Sequence, draft: Ids) -> None:
        self._sequence, self._draft, self._update = sequence, draft, Update(sequence)
        self._masks: list[int] = []
        try:
            self._masks = sequence.guide.masks(draft) if sequence.guide else []
        except GrammarError as error:
            self._fail(str(error))
        # Rows past a token that the constraint forbids get no mask: they cannot be reached.
        masks = self._masks + [None] * (len(draft) + 1 - len(self._masks))
        self.rows = [Row(sequence, draft[:index], mask) for index, mask in enumerate(masks)]

    def settle(self, picks: list[Pick]) -> Update:
        """Append the tokens that stand to the sequence."""
        try:
            for index, pick in enumerate(picks):
                if self._update.finish or not self._take(index, pick):
                    break
        except GrammarError as error:
            self._fail(str(error))
        return self._update

    def _take(self, index: int, pick: Pick) -> bool:
        """Whether the next row still holds."""
        sequence, guide, update = self._sequence, self._sequence.guide, self._update
        if pick.token == BROKEN:
            update.finish, update.error = "error", EngineError(500, OVERFLOW)
            return False
        if guide and not self._masks[index] >> pick.token & 1:
            raise GrammarError("it allows no token that the model can give")
        sequence.tokens.append(pick.token)
        update.tokens.append(pick.token)
        if pick.logprobs:
            update.logprobs.append(pick.logprobs)
        if pick.token in sequence.settings.stop_ids:
            update.finish = "stop"
        elif sequence.remaining == 0:
            update.finish = "length"
        elif guide:
            wished_to_stop = guide.reasoning and pick.favourite in sequence.settings.stop_ids
            guide.advance(pick.token)
            if wished_to_stop and guide.reasoning and not guide.closing:
                guide.note_wish_to_stop()
                if guide.closing:
                    return False  # The masks of the later rows did not foresee this.
        return index < len(self._draft) and pick.token == self._draft[index]

    def _fail(self, cause: str) -> None:
        self._update.finish = "error"
        self._update.error = EngineError(400, f"The constraint cannot be followed: {cause}", param="constraint")
