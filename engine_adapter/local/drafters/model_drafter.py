"""Drafts with a small model that has the same vocabulary.

It has a cache of its own, and catches up with a sequence only when asked to draft, so it costs nothing while unused.
"""

from array import array

from engine_adapter.local.cache.pages import Ids, PageTable
from engine_adapter.local.drafters.base import Drafter
from engine_adapter.local.runners.base import Chunk, Runner
from engine_adapter.local.sequence import Sequence


class ModelDrafter(Drafter):
    """Drafts the greedy continuation of `--draft-model`."""

    name = "model"

    def __init__(self, runner: Runner, pages: int, target: Runner) -> None:
        # The cap gives even a large draft model a try, since the operator asked for it.
        self.cost = min(runner.parameter_count / target.parameter_count, 0.5)
        self.pages = runner.new_page_manager(pages)
        self._runner, self._vocab_size = runner, target.vocab_size
        self._tables: dict[Sequence, PageTable] = {}

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        chunks = self._catch_up(wanted)
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence, chunk in chunks.items() if chunk.rows}
        while chunks:
            logits = self._runner.run(list(chunks.values())).logits
            drafting = [sequence for sequence, chunk in chunks.items() if chunk.rows]
            for sequence, token in zip(drafting, logits[:, : self._vocab_size].argmax(-1).tolist(), strict=True):
                drafts[sequence].append(token)
            chunks = {
                sequence: Chunk(self._tables[sequence], chunks[sequence].end, array("q", drafts[sequence][-1:]), 1, 1)
                for sequence in drafting
                if len(drafts[sequence]) < wanted[sequence]
            }
        return drafts

    def forget(self, sequence: Sequence) -> None:
        if table := self._tables.pop(sequence, None):
            self.pages.close(table, sequence.tokens)

    def _catch_up(self, wanted: dict[Sequence, int]) -> dict[Sequence, Chunk]:
        """Chunks of the tokens that the draft model has not seen. A long prompt is spread over several steps."""
        chunks, budget = {}, self._runner.limits.prefill_tokens
        for sequence, count in wanted.items():
            tokens, table = sequence.tokens, self._tables.setdefault(sequence, PageTable(sequence.table.salt))
            if budget <= 0 or not (table.pages or self.pages.open(table, tokens)):
                continue
            self.pages.advance(table)
            start, end = table.computed, min(len(tokens), table.computed + budget)
            if len(tokens) + count <= self._runner.context_length and self.pages.grow(table, end + count):
                rows = 1 if end == len(tokens) else 0
                chunks[sequence] = Chunk(table, start, self._clamp_ids(tokens[start:end]), rows)
                self.pages.publish(table, tokens, end)
                table.computed = end
                budget -= end - start
        return chunks

    def _clamp_ids(self, tokens: Ids) -> Ids:
        """Keep ids within the draft model's vocabulary: models of one family pad theirs to different sizes."""
        return array("q", (min(token, self._runner.vocab_size - 1) for token in tokens))
