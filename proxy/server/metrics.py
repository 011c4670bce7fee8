"""Our Prometheus metrics. Every name starts with `tokensieve_`, and no label value is chosen by a client."""

import asyncio
from collections.abc import Sized

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from engine_adapter.contract import EngineError
from proxy.errors import TurnFailure
from proxy.server.outcome import Outcome

_PREFIX = "tokensieve"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 300, 900)


class Metrics:
    def __init__(self, in_progress: Sized) -> None:
        registry = self.registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, _PREFIX, registry=registry)

        def seconds(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(name, meaning, labels, _PREFIX, unit="seconds", registry=registry, buckets=_SECONDS)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(name, meaning, (), _PREFIX, registry=registry)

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
        gauge("requests_in_progress", "Requests being served.").set_function(lambda: len(in_progress))
        gauge("tasks", "Tasks on the event loop.").set_function(lambda: len(asyncio.all_tasks()))
        ProcessCollector(_PREFIX, registry=registry)

    def record(self, outcome: Outcome) -> None:
        self._requests.labels(outcome.route, outcome.status).inc()
        self._duration.labels(outcome.route).observe(outcome.seconds)
        if outcome.first_token_seconds is not None:
            self._first_token.observe(outcome.first_token_seconds)
        for counter, counts in (
            (self._tokens, outcome.tokens),
            (self._finishes, outcome.finishes),
            (self._repairs, outcome.repairs),
            (self._dropped, outcome.dropped),
            (self._recoveries, outcome.recoveries),
            (self._leaks, outcome.leaks),
        ):
            for label, count in counts.items():
                counter.labels(label).inc(count)
        if isinstance(outcome.error, TurnFailure):
            self._failures.labels(outcome.error.code).inc()
        elif isinstance(outcome.error, EngineError):
            self._upstream_errors.labels(outcome.error.status).inc()

    def render(self) -> bytes:
        return generate_latest(self.registry)
