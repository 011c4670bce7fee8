"""Our Prometheus metrics. Every name starts with `tokensieve_`, and no label value is chosen by a client.

To add a counter or a histogram:

1. Declare it in `Metrics.__init__`, with `counter` or `seconds`. Those add the prefix and the label `model`, and make
   it add up over several workers.
2. Count it in `Metrics.record`, which runs once as each request ends and sees only a `RequestSummary`.
3. If the summary lacks the fact, give it a field in `request_summary.py`. A fact about one choice is set by the turn
   on `proxy.reply.Report`, and added up in `RequestSummary._add_report`. A fact about the HTTP request is read in
   `RequestSummary.of`, from the values that `request_keys.py` lists.
4. Add a row to the table under "Metrics" in docs/operations.md. tests/proxy/server/test_metrics.py fails until it is
   there, and is also where the new count is tested.

A gauge is a row in `_Gauges.collect` in place of steps 1 to 3. It describes only the worker that answers the scrape,
unless its value comes from memory that the workers share, as the budget's do.
"""

import asyncio
import os
from collections.abc import Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest, values
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from engine_adapter import EngineError
from proxy.audit.checker import FAULT_KINDS
from proxy.budget import Budget
from proxy.errors import TurnFailure
from proxy.server.request_summary import RequestSummary

_PREFIX = "tokensieve"
_BUCKET_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 300, 900)
_MAX_MODEL_LABELS = 64


def share_between_workers(folder: str, worker: int) -> None:
    """Keep this worker's counts in files, which any worker can add up. A restarted worker goes on from them."""
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
    # prometheus_client picks its undocumented `ValueClass` on import, before the folder exists, so we pick again. Its
    # files are then named by the worker's index and not by its pid. Setting a name that is gone would fail in silence.
    if not hasattr(values, "ValueClass"):
        raise RuntimeError("This version of prometheus-client is not supported: it has no values.ValueClass.")
    values.ValueClass = values.MultiProcessValue(lambda: worker)  # type: ignore[no-untyped-call]


class Metrics:
    """The proxy's metrics: each is declared in `__init__` and counted in `record`."""

    def __init__(self, budget: Budget) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_Gauges(budget))
        has_workers = len(budget.usages) > 1
        if has_workers:
            MultiProcessCollector(self.registry)  # type: ignore[no-untyped-call]
        # With workers, the collector above reads every count from the files, so a metric must not be registered too.
        registry = None if has_workers else self.registry
        self._models: set[str] = set()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ("model", *labels), _PREFIX, registry=registry)

        def seconds(name: str, meaning: str, *labels: str) -> Histogram:
            labels = ("model", *labels)
            return Histogram(name, meaning, labels, _PREFIX, unit="seconds", registry=registry, buckets=_BUCKET_SECONDS)

        self._requests = counter("requests", "Requests that have ended, by outcome.", "route", "status")
        self._duration = seconds("request_duration", "From a request's arrival to its end.", "route")
        self._first_token = seconds("time_to_first_token", "From a request's arrival to the engine's first token.")
        self._tokens = counter("tokens", "Tokens, as reported in usage.", "kind")
        self._finishes = counter("finishes", "Choices that have finished.", "reason")
        self._repairs = counter("repairs", "Repairs made to the model's output.", "kind")
        self._dropped = counter("dropped", "Calls and text that were withheld.", "kind")
        self._recoveries = counter("recoveries", "Further generations of a turn.", "cause")
        self._leaks = counter("leaks", "Choices whose content held markup: the format may be wrong.", "kind")
        self._failures = counter("turn_failures", "Requests that failed despite their retries.", "code")
        self._upstream_errors = counter("upstream_errors", "Requests that the engine refused or failed.", "status")
        self._shadow_replies = counter("shadow_replies", "Relayed replies, by what came of the check.", "result")
        self._shadow_faults = counter("shadow_faults", "Relayed replies that had a fault of this kind.", "kind")

    def record(self, summary: RequestSummary) -> None:
        model = self._model_label(summary.base_model)
        self._requests.labels(model, summary.route, summary.status).inc()
        self._duration.labels(model, summary.route).observe(summary.seconds)
        if summary.first_token_seconds is not None:
            self._first_token.labels(model).observe(summary.first_token_seconds)
        # Each of these has one label, whose values are the keys of the summary's counts.
        for counter, counts in (
            (self._tokens, summary.tokens),
            (self._finishes, summary.finishes),
            (self._repairs, summary.repairs),
            (self._dropped, summary.dropped),
            (self._recoveries, summary.recoveries),
            (self._leaks, summary.leaks),
        ):
            for label, count in counts.items():
                counter.labels(model, label).inc(count)
        if summary.shadow:
            self._shadow_replies.labels(model, summary.shadow).inc()
            # Every kind is touched, because a series that starts at 1 hides its first fault from `rate`.
            for kind in FAULT_KINDS:
                self._shadow_faults.labels(model, kind).inc(1 if kind in summary.faults else 0)
        if isinstance(summary.error, TurnFailure):
            self._failures.labels(model, summary.error.code).inc()
        elif isinstance(summary.error, EngineError):
            self._upstream_errors.labels(model, summary.error.status).inc()

    def _model_label(self, model: str | None) -> str:
        """A server can gain models without end, so those past the limit share one label."""
        if not model:
            return ""
        if len(self._models) < _MAX_MODEL_LABELS:
            self._models.add(model)
        return model if model in self._models else "other"

    def render(self) -> bytes:
        return generate_latest(self.registry)


class _Gauges(Collector):
    """The metrics that are read at the moment of a scrape."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget

    def collect(self) -> Iterator[Metric]:
        budget = self._budget
        for name, meaning, value in (
            ("requests_in_progress", "Requests being served.", budget.requests),
            ("memory_leased_bytes", "Memory set aside for the requests in progress.", budget.leased),
            ("memory_budget_bytes", "The most that can be set aside for them.", budget.capacity),
            ("tasks", "Tasks on the event loop of the worker that answers.", len(asyncio.all_tasks())),
        ):
            yield GaugeMetricFamily(f"{_PREFIX}_{name}", meaning, value)
        yield from self._processes()

    def _processes(self) -> list[Metric]:
        """The CPU, memory and open files of this process, or of each worker under the label `worker`."""
        workers = self._budget.usages[:-1]  # The last usage is their parent's, or that of the only process.
        families: dict[str, Metric] = {}
        if not workers:
            return list(ProcessCollector(_PREFIX, registry=None).collect())
        for index, usage in enumerate(workers):
            for family in ProcessCollector(_PREFIX, partial(str, usage.pid), registry=None).collect():
                samples, family.samples = family.samples, []
                labelled = (sample._replace(labels={"worker": str(index)}) for sample in samples)
                families.setdefault(family.name, family).samples += labelled
        return list(families.values())
