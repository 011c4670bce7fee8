"""Our Prometheus metrics. Every name starts with `tokensieve_`, and no label value is chosen by a client."""

import asyncio
import os
from collections.abc import Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest, values
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from engine_adapter import EngineError
from proxy.audit.checker import KINDS
from proxy.budget import Budget
from proxy.errors import TurnFailure
from proxy.server.outcome import Outcome

_PREFIX = "tokensieve"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 300, 900)
_MOST_MODELS = 64


def share_through(folder: str, worker: int) -> None:
    """Keep this process's counts in files that any worker can add up. A worker that is restarted goes on from them."""
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
    values.ValueClass = values.MultiProcessValue(lambda: worker)  # type: ignore[no-untyped-call]


class Metrics:
    def __init__(self, budget: Budget) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_Gauges(budget))
        has_workers = len(budget.usages) > 1
        if has_workers:
            MultiProcessCollector(self.registry)  # type: ignore[no-untyped-call]
        registry = None if has_workers else self.registry
        self._models: set[str] = set()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ("model", *labels), _PREFIX, registry=registry)

        def seconds(name: str, meaning: str, *labels: str) -> Histogram:
            labels = ("model", *labels)
            return Histogram(name, meaning, labels, _PREFIX, unit="seconds", registry=registry, buckets=_SECONDS)

        self._requests = counter("requests", "Requests that have ended, by outcome.", "route", "status")
        self._duration = seconds("request_duration", "From a request's arrival to its end.", "route")
        self._first_token = seconds("time_to_first_token", "From a request's arrival to the engine's first token.")
        self._tokens = counter("tokens", "Tokens, as reported in usage.", "kind")
        self._finishes = counter("finishes", "Choices that have finished.", "reason")
        self._repairs = counter("repairs", "Repairs made to the model's output.", "kind")
        self._dropped = counter("dropped", "Calls and text that were withheld.", "kind")
        self._recoveries = counter("recoveries", "Further generations of a turn.", "cause")
        self._leaks = counter("leaks", "Choices whose content held markup: the format may be wrong.", "kind")
        self._failures = counter("turn_failures", "Requests that failed despite those continuations.", "code")
        self._upstream_errors = counter("upstream_errors", "Requests that the engine refused or failed.", "status")
        self._shadow_replies = counter("shadow_replies", "Relayed replies, by what came of the check.", "result")
        self._shadow_faults = counter("shadow_faults", "Relayed replies that had a fault of this kind.", "kind")

    def record(self, outcome: Outcome) -> None:
        model = self.model_label(outcome.base_model)
        self._requests.labels(model, outcome.route, outcome.status).inc()
        self._duration.labels(model, outcome.route).observe(outcome.seconds)
        if outcome.first_token_seconds is not None:
            self._first_token.labels(model).observe(outcome.first_token_seconds)
        for counter, counts in (
            (self._tokens, outcome.tokens),
            (self._finishes, outcome.finishes),
            (self._repairs, outcome.repairs),
            (self._dropped, outcome.dropped),
            (self._recoveries, outcome.recoveries),
            (self._leaks, outcome.leaks),
        ):
            for label, count in counts.items():
                counter.labels(model, label).inc(count)
        if outcome.shadow:
            self._shadow_replies.labels(model, outcome.shadow).inc()
            for kind in KINDS:  # A series that starts at 1 would hide its first fault from `rate`.
                self._shadow_faults.labels(model, kind).inc(kind in outcome.faults)
        if isinstance(outcome.error, TurnFailure):
            self._failures.labels(model, outcome.error.code).inc()
        elif isinstance(outcome.error, EngineError):
            self._upstream_errors.labels(model, outcome.error.status).inc()

    def model_label(self, model: str | None) -> str:
        """A server can gain models without end, so those past the first few share one label."""
        if model and len(self._models) < _MOST_MODELS:
            self._models.add(model)
        return model if model in self._models else "other" if model else ""

    def render(self) -> bytes:
        return generate_latest(self.registry)


class _Gauges(Collector):
    """What is read at the moment of a scrape."""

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
        """With workers, the last usage is that of their parent, which serves no request."""
        workers, families = self._budget.usages[:-1], dict[str, Metric]()
        if not workers:
            return list(ProcessCollector(_PREFIX, registry=None).collect())
        for index, usage in enumerate(workers):
            for family in ProcessCollector(_PREFIX, partial(str, usage.pid), registry=None).collect():
                samples, family.samples = family.samples, []
                labelled = (sample._replace(labels={"worker": str(index)}) for sample in samples)
                families.setdefault(family.name, family).samples += labelled
        return list(families.values())
