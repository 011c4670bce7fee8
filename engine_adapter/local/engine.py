"""A step is schedule, draft, run, verify, emit. There is no I/O here, and one thread calls everything."""

from collections.abc import Iterable
from itertools import islice

import torch

from engine_adapter.local.cache.pages import Ids
from engine_adapter.local.drafters.base import Drafter
from engine_adapter.local.drafters.speculator import Speculator
from engine_adapter.local.metrics import EngineMetrics
from engine_adapter.local.runners.base import Chunk, Runner
from engine_adapter.local.sampler import Sampler
from engine_adapter.local.scheduler import Scheduler
from engine_adapter.local.sequence import Sequence, SequenceUpdate
from engine_adapter.local.verifier import Verification


class Engine:
    """Generates tokens for a batch of sequences, one pass of the model at a time."""

    def __init__(
        self, runner: Runner, pages: int, max_batch: int, drafters: Iterable[Drafter] = (), draft_tokens: int = 0
    ) -> None:
        self.runner = runner
        self.metrics = EngineMetrics()
        self.sampler = Sampler(runner.device)
        self.pages = runner.new_page_manager(pages)
        self.speculator = Speculator(
            list(drafters), min(draft_tokens, runner.max_draft_tokens), runner.limits, self.pages, self.metrics
        )
        self.scheduler = Scheduler(self.pages, max_batch, runner, self.metrics, self.speculator.forget)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, sequence: Sequence) -> None:
        self.scheduler.waiting.append(sequence)

    @torch.inference_mode()
    def step(self) -> list[SequenceUpdate]:
        """Run the model once, and return the new tokens of each sequence that got any."""
        plan = self.scheduler.schedule()
        if not plan:
            return []
        # A sequence that is part of the way through its prompt gets no new token.
        sampling = [sequence for sequence, end in plan.items() if end == len(sequence.tokens)]
        drafts = self.speculator.draft(sampling)
        chunks = {sequence: _chunk(sequence, end, drafts.get(sequence)) for sequence, end in plan.items()}
        output = self.runner.run(list(chunks.values()))
        updates = self._verify(output.logits, drafts) if sampling else []

        for sequence, chunk in chunks.items():
            # Rejected draft tokens stay in the cache past `computed`, until they are overwritten.
            sequence.table.computed = min(chunk.end, len(sequence.tokens) - 1)
        self.speculator.observe(chunks, output, updates)
        for update in updates:
            if update.finish:
                self.scheduler.release(update.sequence)
        self.metrics.steps.inc()
        self.metrics.generated_tokens.inc(sum(len(update.tokens) for update in updates))
        return updates

    def _verify(self, logits: torch.Tensor, drafts: dict[Sequence, Ids]) -> list[SequenceUpdate]:
        """Sample every row of logits, and keep for each sequence the tokens that agree with its draft."""
        # On a GPU the model is still running while the masks are computed here.
        verifications = [Verification(sequence, draft) for sequence, draft in drafts.items()]
        rows = [row for verification in verifications for row in verification.rows]
        sampled = iter(self.sampler.sample(logits, rows).read())
        return [verification.accept(list(islice(sampled, len(verification.rows)))) for verification in verifications]


def _chunk(sequence: Sequence, end: int, draft: "Ids | None") -> Chunk:
    """The tokens that the runner computes for one sequence in this step, followed by its draft."""
    start = sequence.table.computed
    tokens = sequence.tokens[start:end]
    if draft is None:  # The prompt goes on in a later step, so no logits are needed yet.
        return Chunk(sequence.table, start, tokens, 0)
    return Chunk(sequence.table, start, tokens + draft, len(draft) + 1, len(draft))
