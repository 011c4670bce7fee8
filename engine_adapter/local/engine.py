"""A step is schedule, draft, run, verify, emit. There is no I/O here, and one thread calls everything."""

from array import array
from collections.abc import Iterable
from itertools import islice

import torch

from engine_adapter.local.drafters.drafter import Drafter
from engine_adapter.local.drafters.pacer import Pacer
from engine_adapter.local.metrics import Metrics
from engine_adapter.local.pages import Ids
from engine_adapter.local.runners.runner import Chunk, Runner
from engine_adapter.local.sampler import Sampler
from engine_adapter.local.scheduler import Scheduler
from engine_adapter.local.sequence import Sequence, Update
from engine_adapter.local.verifier import Verification


class Engine:
    def __init__(
        self, runner: Runner, pages: int, max_batch: int, drafters: Iterable[Drafter] = (), draft_tokens: int = 0
    ) -> None:
        self.runner, self.metrics, self.sampler = runner, Metrics(), Sampler(runner.device)
        self.pages = runner.new_pages(pages)
        self.pacer = Pacer(
            list(drafters), min(draft_tokens, runner.longest_draft), runner.pace, self.pages, self.metrics
        )
        self.scheduler = Scheduler(self.pages, max_batch, runner, self.metrics, self.pacer.forget)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, sequence: Sequence) -> None:
        self.scheduler.waiting.append(sequence)

    @torch.inference_mode()
    def step(self) -> list[Update]:
        plan = self.scheduler.schedule()
        if not plan:
            return []
        sampling = [sequence for sequence, end in plan.items() if end == len(sequence.tokens)]
        drafts = self.pacer.draft(sampling)
        chunks = {sequence: _chunk(sequence, end, drafts.get(sequence)) for sequence, end in plan.items()}
        output = self.runner.run(list(chunks.values()))
        updates = self._verify(output.logits, drafts) if sampling else []

        for sequence, chunk in chunks.items():
            # Rejected tokens stay behind in the cache, past this mark, until they are overwritten.
            sequence.table.computed = min(chunk.end, len(sequence.tokens) - 1)
        self.pacer.observe(chunks, output, updates)
        for update in updates:
            if update.finish:
                self.scheduler.release(update.sequence)
        self.metrics.steps.inc()
        self.metrics.generated_tokens.inc(sum(len(update.tokens) for update in updates))
        return updates

    def _verify(self, logits: torch.Tensor, drafts: dict[Sequence, Ids]) -> list[Update]:
        # On a GPU the model is still running while the masks are computed here.
        verifications = [Verification(sequence, draft) for sequence, draft in drafts.items()]
        rows = [row for verification in verifications for row in verification.rows]
        picks = iter(self.sampler.sample(logits, rows).read())
        return [verification.settle(list(islice(picks, len(verification.rows)))) for verification in verifications]


def _chunk(sequence: Sequence, end: int, draft: "Ids | None") -> Chunk:
    start = sequence.table.computed
    rows = 0 if draft is None else len(draft) + 1
    return Chunk(sequence.table, start, sequence.tokens[start:end] + (draft or array("q")), rows, len(draft or ()))
