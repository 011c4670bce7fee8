"""Drafts with a small model that has the same vocabulary.

It has a cache of its own, and catches up with a sequence only when asked to draft, so it costs nothing while unused.
"""

from array import array

from engine_adapter.local.drafters.drafter import Drafter
from engine_adapter.local.pages import Ids, Table
from engine_adapter.local.runners.runner import Chunk, Runner
from engine_adapter.local.sequence import Sequence


class SmallModel(Drafter):
    name = "model"

    def __init__(self, runner: Runner, pages: int, target: Runner) -> None:
        self.cost = min(runner.weights / target.weights, 0.5)  # However large, it was asked for, so it is tried.
        self.pages = runner.new_pages(pages)
        self._runner, self._width = runner, target.width
        self._tables: dict[Sequence, Table] = {}

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        chunks = self._catch_up(wanted)
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence, chunk in chunks.items() if chunk.rows}
        while chunks:
            logits = self._runner.run(list(chunks.values())).logits
            drafting = [sequence for sequence, chunk in chunks.items() if chunk.rows]
            for sequence, token in zip(drafting, logits[:, : self._width].argmax(-1).tolist(), strict=True):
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
        """The tokens that the small model has not seen. A long prompt is spread over steps, and drafts at its end."""
        chunks, budget = {}, self._runner.pace.prefill_tokens
        for sequence, count in wanted.items():
            tokens, table = sequence.tokens, self._tables.setdefault(sequence, Table(sequence.table.salt))
            if budget <= 0 or not (table.pages or self.pages.open(table, tokens)):
                continue
            self.pages.advance(table)
            start, end = table.computed, min(len(tokens), table.computed + budget)
            if len(tokens) + count <= self._runner.context_length and self.pages.grow(table, end + count):
                chunks[sequence] = Chunk(table, start, self._readable(tokens[start:end]), int(end == len(tokens)))
                self.pages.publish(table, tokens, end)
                table.computed, budget = end, budget - (end - start)
        return chunks

    def _readable(self, tokens: Ids) -> Ids:
        """Models of one family pad their vocabulary to different widths."""
        return array("q", (min(token, self._runner.width - 1) for token in tokens))
