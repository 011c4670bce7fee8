"""Which sequences run in the next step, and how many of their tokens.

First come, first served. Every decoding sequence runs in every step, and prompts share a budget of tokens beside them.
When pages run out, the youngest sequence is preempted: it frees its pages and waits at the head of the queue. So the
oldest sequence always finishes.
"""

from collections import deque
from collections.abc import Callable

from engine_adapter.local.cache.pages import PAGE_TOKENS, PageManager
from engine_adapter.local.metrics import EngineMetrics
from engine_adapter.local.runners.base import Runner
from engine_adapter.local.sequence import Sequence


class Scheduler:
    """Moves sequences between the queue and the running batch, and gives them cache pages."""

    def __init__(
        self,
        pages: PageManager,
        max_batch: int,
        runner: Runner,
        metrics: EngineMetrics,
        on_leave: Callable[[Sequence], None],
    ) -> None:
        self.pages, self._max_batch, self._runner = pages, max_batch, runner
        self._metrics, self._on_leave = metrics, on_leave
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        metrics.waiting.set_function(lambda: len(self.waiting))
        metrics.running.set_function(lambda: len(self.running))
        metrics.cache_usage.set_function(lambda: 1 - pages.free / pages.count)

    def schedule(self) -> dict[Sequence, int]:
        """The sequences of the step, each with the position up to which it is computed."""
        self._drop_cancelled()
        plan: dict[Sequence, int] = {}
        budget = self._runner.limits.prefill_tokens
        for sequence in self.running:
            self.pages.advance(sequence.table)
        # Running sequences come first. Waiting ones are admitted while some of the budget is left.
        while len(plan) < len(self.running) or (budget > 0 and self._admit(plan)):
            sequence = self.running[len(plan)]
            table, tokens = sequence.table, sequence.tokens
            end = self.pages.chunk_end(table, self._chunk_end(sequence, budget))
            if not self.pages.grow(table, end):
                self._preempt()
                budget = 0
                continue
            plan[sequence] = end
            if end - table.computed > 1:
                # The general runner takes one prompt a step: it cannot batch, and the next may reuse this one's cache.
                budget = budget - (end - table.computed) if self._runner.paged else 0
            # Pages are published before they are computed, so that choices which arrive together share their prompt.
            self.pages.publish(table, tokens, end)
        self._runner.trim_saved_prefixes(self.pages.free * PAGE_TOKENS)
        return plan

    def release(self, sequence: Sequence) -> None:
        """Take a sequence out of the batch and free its pages."""
        self.running.remove(sequence)
        self.pages.close(sequence.table, sequence.tokens)
        self._on_leave(sequence)

    def _chunk_end(self, sequence: Sequence, budget: int) -> int:
        end = sequence.table.computed + max(budget, 1)
        length = len(sequence.tokens)
        return length if budget > 0 and length - end <= self._runner.limits.overrun_tokens else end

    def _drop_cancelled(self) -> None:
        self.waiting = deque(sequence for sequence in self.waiting if not sequence.cancelled)
        for sequence in [sequence for sequence in self.running if sequence.cancelled]:
            self.release(sequence)

    def _admit(self, plan: dict[Sequence, int]) -> bool:
        """Move the first waiting sequence into the batch, if there is room for it."""
        if not self.waiting or len(self.running) == self._max_batch:
            return False
        sequence = self.waiting[0]
        if _should_wait_for_resume_point(sequence, plan) or not self.pages.open(sequence.table, sequence.tokens):
            return False
        self._runner.resume(sequence.table, sequence.tokens)
        self.running.append(self.waiting.popleft())
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.table.computed
            self._metrics.prompt_tokens.inc(sequence.prompt_length)
            self._metrics.cached_tokens.inc(sequence.cached_tokens)
        return True

    def _preempt(self) -> None:
        youngest = self.running[-1]
        self.release(youngest)
        self.waiting.appendleft(youngest)
        self._metrics.preemptions.inc()


def _should_wait_for_resume_point(sequence: Sequence, plan: dict[Sequence, int]) -> bool:
    """Whether this step saves a resume point that the sequence can start from, if it waits for the next step."""
    return any(
        end in other.table.resume_points
        and other.table.salt == sequence.table.salt
        and other.tokens[:end] == sequence.tokens[:end]
        for other, end in plan.items()
    )
